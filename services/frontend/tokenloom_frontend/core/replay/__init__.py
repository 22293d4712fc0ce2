"""What lets a session outlive its executor: its log, and the requests that rebuild it on another."""

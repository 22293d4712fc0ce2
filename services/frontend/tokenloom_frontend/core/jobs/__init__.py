"""The state of each request while executors work on it."""

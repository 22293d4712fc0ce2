"""What both services and the command need. None of it is public."""

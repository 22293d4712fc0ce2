"""What both services must agree on about sessions."""

# How many of a session's answered requests `after` can name. A frontend hands these to the next executor.
REMEMBERED_OUTCOMES = 4096

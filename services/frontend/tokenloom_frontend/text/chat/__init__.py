"""From a Chat message to the text of a prompt."""

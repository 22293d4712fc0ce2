"""The producers of passes behind Generate, Score and Embed."""

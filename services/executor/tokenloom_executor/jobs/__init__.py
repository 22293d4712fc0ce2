"""The jobs behind Generate, Score and Embed."""

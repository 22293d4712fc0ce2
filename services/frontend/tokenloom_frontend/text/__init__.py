"""Everything between text and token ids. interface.py says what it offers."""

from tokenloom_frontend.text.loading import load_text

__all__ = ["load_text"]

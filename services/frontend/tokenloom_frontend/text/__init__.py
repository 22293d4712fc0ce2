"""Everything between text and token ids. model.py says what it offers."""

from tokenloom_frontend.text.loading import load_text

__all__ = ["load_text"]

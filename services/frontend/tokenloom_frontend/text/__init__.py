"""Everything between text and token ids. model.py says what it offers."""

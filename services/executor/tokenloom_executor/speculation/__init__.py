"""Guesses tokens cheaply and checks them in one pass. Each is drawn as usual, so the output is the same."""

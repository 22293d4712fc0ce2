"""Writes every kind of constraint, and calls in the format of a model, as Lark grammars for llguidance."""

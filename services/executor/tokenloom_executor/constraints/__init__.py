"""Which tokens a grammar allows next, worked out by llguidance from the frontend's table of pieces."""

from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.grammars import Grammars, grammars_for

__all__ = ["Constraint", "Grammars", "grammars_for"]

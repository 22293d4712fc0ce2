"""What limits one choice's next token."""

from abc import ABC, abstractmethod

from tokenloom_executor.constraints.token_table import Mask


class Constraint(ABC):
    """Not thread-safe, but forks share nothing that changes."""

    @abstractmethod
    def fork(self) -> "Constraint": ...

    @abstractmethod
    def advance(self, token: int) -> None:
        """Never raises: if the token doesn't fit, the next call of `allowed` does."""

    @abstractmethod
    def rollback(self, count: int) -> None: ...

    @abstractmethod
    def prepare(self) -> None:
        """Does the costly part of `allowed` beforehand. Never raises."""

    @abstractmethod
    def allowed(self) -> Mask | None:
        """Not to be written to. None while any token may come."""

    @abstractmethod
    def allows(self, token: int) -> bool: ...

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Nothing but an ending can follow."""

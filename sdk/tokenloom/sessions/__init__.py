"""Driving the model pass by pass: `Client.session()` gives a Session, and `Session.context()` a Context."""

from tokenloom.sessions._context import Context
from tokenloom.sessions._session import Session
from tokenloom.sessions._stream import Reply

__all__ = ["Context", "Reply", "Session"]

"""Driving the model pass by pass: `Client.session()` gives a Session, and `Session.context()` a Context.

The logic is written once, in the asyncio classes. The blocking ones run it on a stream that never suspends.
"""

from tokenloom.sessions._blocking import Context, Session
from tokenloom.sessions._context import AsyncContext
from tokenloom.sessions._session import AsyncSession
from tokenloom.sessions._stream import Reply

__all__ = ["AsyncContext", "AsyncSession", "Context", "Reply", "Session"]

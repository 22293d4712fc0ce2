"""Hands sessions their part of what a frontend sends. Runs on the engine's thread."""

from google.protobuf.message import Message

from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.link import FrontendLink
from tokenloom_executor.sessions.command import Envelope
from tokenloom_executor.sessions.history import NO_ID
from tokenloom_executor.sessions.outputs import Samples
from tokenloom_executor.sessions.registry import SessionRegistry
from tokenloom_executor.sessions.session import ServedSession
from tokenloom_executor.sessions.state import SessionState


def receive_sessions(
    registry: SessionRegistry, link: FrontendLink, message: executor_pb2.LinkRequest
) -> None:
    for new in message.new_sessions:
        tenant, shared = new.tenant, registry.shared
        shared.pages_of(tenant.name).limit = (
            tenant.session_pages if tenant.HasField("session_pages") else None
        )
        state = SessionState(shared, new.name, tenant.name, tenant.weight or 1.0, link.token_range)
        link.work[new.id] = ServedSession(new.id, state, link.results, registry)
    for resumed in message.resumed_sessions:
        if isinstance(session := link.work.get(resumed.session_id), ServedSession):
            _resume(session, resumed)
    for entry in message.session_requests:
        if isinstance(session := link.work.get(entry.session_id), ServedSession):
            refusal = RequestError.from_failure(entry.refusal) if entry.HasField("refusal") else None
            envelope = Envelope(entry.serial, entry.snapshot_id, entry.HasField("resent"))
            last_id = _read_id(entry.resent, "last_id") if envelope.resent else None
            session.receive(entry.request, envelope, refusal, last_id)
    for number in message.unlogged_session_ids:
        if isinstance(session := link.work.get(number), ServedSession):
            session.state.logged = False


def _resume(session: ServedSession, message: executor_pb2.ResumedSession) -> None:
    session.history.restore(
        _read_id(message, "last_id"),
        message.answered_ids,
        set(message.failed_ids),
        _read_id(message, "forgotten_id"),
        _read_id(message, "forgotten_failure_id"),
    )
    session.restore_queues(
        (
            state.queue,
            Samples.after(state.drawn, state.last_token),
            state.halted_by if state.HasField("halted_by") else None,
        )
        for state in message.queues
    )


def _read_id(message: Message, field: str) -> int:
    return getattr(message, field) if message.HasField(field) else NO_ID

"""`tokenloom stats`: GetStats as tables."""

from typing import Any

from tokenloom_cli.remote import connect, with_remote_flags
from tokenloom_cli.tables import AsJson, print_json, print_table

_FIELDS = (
    "model fingerprint ready running waiting total_pages free_pages cached_pages held_pages"
    " steps computed_tokens restored_tokens preemptions"
)


@with_remote_flags
def stats(as_json: AsJson = False, **remote: Any) -> None:
    """Show each executor's load, pages and sessions. Takes an admin token if tokens are in use."""
    with connect(remote, timeout=30) as client:
        executors = client.stats()
    if as_json:
        print_json(executors)
        return
    print_table(
        ["executor", *(executor.address for executor in executors)],
        ([name.replace("_", " "), *(getattr(e, name) for e in executors)] for name in _FIELDS.split()),
    )
    sessions = [(name, e.address, pages) for e in executors for name, pages in sorted(e.sessions.items())]
    snapshots = [(snapshot.name, e.address, snapshot.count) for e in executors for snapshot in e.snapshots]
    for kind, size, rows in ("session", "pages", sessions), ("snapshot", "size", snapshots):
        if rows:
            print()
            print_table([kind, "executor", size], rows)

"""One commit of a model on the Hugging Face hub. Whatever the cache can answer, the hub isn't asked."""

import contextlib
import io
import json
import logging
import re
import sys
import uuid
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
import structlog
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, tqdm, validate_repo_id

from tokenloom_common.failures import StartupError
from tokenloom_common.logs import PROGRESS_SECONDS

COMMIT = re.compile("[0-9a-f]{40}")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
LISTING_SECONDS = 10
LISTING_RETRIES = 3

log = structlog.get_logger()


class HubCommit:
    def __init__(self, repo: str, revision: str | None) -> None:
        """A branch or tag keeps the commit that it first had here, so a restart never gets other weights."""
        self.repo = repo
        # Why the hub gave no list of the files. Until it does, one that isn't cached may exist or not.
        self.outage = ""
        # The files that were taken to be absent for that reason.
        self.unconfirmed: set[str] = set()
        revision = revision or constants.DEFAULT_REVISION
        if not _REVISION.fullmatch(revision):
            raise StartupError(f"--revision must be a branch, a tag or a commit, not {revision!r}")
        try:
            validate_repo_id(repo)
        except errors.HFValidationError as error:
            raise StartupError(f"model {repo!r} is neither a folder nor a name on the hub") from error
        logging.getLogger("huggingface_hub").handlers = [_ToOurLog()]
        self._folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
        self.commit = revision if COMMIT.fullmatch(revision) else self._resolve(revision)

    def find(self, filename: str) -> Path | None:
        """Downloads the file if need be. None if the commit has no such file."""
        cached = huggingface_hub.try_to_load_from_cache(self.repo, filename, revision=self.commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        if self._listing is None:
            self.unconfirmed.add(filename)
        return self._download(filename) if filename in (self._listing or ()) else None

    def names(self) -> list[str]:
        """All of the commit's files, or in an outage the cached ones."""
        if self._listing is not None:
            return self._listing
        snapshot = self._folder / "snapshots" / self.commit
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def _resolve(self, revision: str) -> str:
        ref = self._folder / "refs" / revision
        with contextlib.suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := ref.read_text().strip()):
                return commit
        commit, self._listing = self._ask_or_fail(revision)
        _remember(ref, commit)
        return commit

    @cached_property
    def _listing(self) -> list[str] | None:
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads(self._listing_file(self.commit).read_bytes()))
        # What `hf download` leaves.
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return [
                file.path for file in huggingface_hub.get_cached_repo_tree(self.repo, revision=self.commit)
            ]
        if not (self._folder / "snapshots" / self.commit).is_dir():
            return self._ask_or_fail(self.commit)[1]
        try:
            return self._ask(self.commit, retries=0)[1]
        except Exception as error:  # the library's HTTP client has errors of its own
            self.outage = _cause(error)
            log.warning("going on with the cached files alone", model=self.repo, cause=self.outage)
            return None

    def _listing_file(self, commit: str) -> Path:
        return self._folder / "listings" / f"{commit}.json"

    def _ask(self, revision: str, retries: int) -> tuple[str, list[str]]:
        """The revision's commit and its files. The library's own call for this has no retries."""
        url = f"{constants.ENDPOINT}/api/models/{self.repo}/revision/{quote(revision, safe='')}"
        headers = build_hf_headers()
        response = http_backoff("GET", url, headers=headers, timeout=LISTING_SECONDS, max_retries=retries)
        hf_raise_for_status(response)
        info = huggingface_hub.ModelInfo(**response.json())
        if not (info.sha and COMMIT.fullmatch(info.sha) and info.siblings):
            raise ValueError("it lists no commit or no files")
        names = [file.rfilename for file in info.siblings]
        _remember(self._listing_file(info.sha), json.dumps(names))
        return info.sha, names

    def _ask_or_fail(self, revision: str) -> tuple[str, list[str]]:
        try:
            return self._ask(revision, LISTING_RETRIES)
        except errors.RevisionNotFoundError as error:
            raise StartupError(f"model {self.repo!r} has no revision {revision!r}") from error
        except Exception as error:
            problem = f"is neither a folder nor in the cache at revision {revision!r}"
            raise StartupError(f"model {self.repo!r} {problem}, and {_cause(error)}") from error

    def _download(self, filename: str) -> Path:
        """The library resumes a download that is cut, and puts a file in the cache only when it is whole."""
        log.info("downloading", model=self.repo, commit=self.commit, file=filename)
        progress = None if sys.stderr.isatty() else _ProgressLines
        try:
            path = huggingface_hub.hf_hub_download(
                self.repo, filename, revision=self.commit, tqdm_class=progress
            )
        except Exception as error:
            raise StartupError(
                f"model {self.repo!r} lacks {filename} in the cache, and {_cause(error)}"
            ) from error
        return Path(path)


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub doesn't know it: check the name, and for a private model HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        refused = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        return f"the hub answered {status}" + (": check HF_TOKEN" if refused else "")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "the hub is out of reach, since HF_HUB_OFFLINE is set"
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"fetching from the hub failed: {reason}"


def _remember(path: Path, text: str) -> None:
    """Whole or not at all, since services share the cache. A read-only one is no reason to stop."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)


class _ToOurLog(logging.Handler):
    """The library reports its retries in plain text, which would break a JSON log."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning("the hub's client reports", message=" ".join(record.getMessage().split()))


class _ProgressLines(tqdm):
    def __init__(self, **options: Any) -> None:
        pace = {"mininterval": PROGRESS_SECONDS, "delay": PROGRESS_SECONDS}
        super().__init__(**options | pace | {"disable": False, "file": io.StringIO()})  # type: ignore[no-untyped-call]

    def display(self, *_: object, **__: object) -> None:
        percent = int(100 * self.n / self.total) if self.total else None
        log.info("downloading", file=self.desc, megabytes=int(self.n // 10**6), percent=percent)

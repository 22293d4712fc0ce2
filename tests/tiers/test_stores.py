"""The folder and a real Valkey, through the client that checks their records."""

import os
import random
import shutil
import signal
import stat
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash
from structlog.testing import capture_logs

from tests.support.certificates import Authority
from tests.support.processes import wait_until
from tests.support.toy_tiers import DictStore, HandLanes
from tests.support.valkey_server import ValkeyServer
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.tiers import lane, records
from tokenloom_executor.cache.tiers.client import Space, StoreClient
from tokenloom_executor.cache.tiers.opening import open_store

SIZE = 50_000
PASSWORD = "p@ss w/rd"


def connect(fingerprint="fp_a", identity="v1 cpu", timeout=30, **settings):
    store = open_store(ExecutorSettings(model="toy", kv_store_timeout_seconds=timeout, **settings))
    return StoreClient(store, fingerprint, identity, timeout)


def address(number):
    return str(number).encode(), 0


def content(number):
    return np.random.default_rng(number).integers(0, 256, SIZE, np.uint8)


def write(client, numbers):
    return client.write(Space.PREFIXES, [(address(each), content(each)) for each in numbers]).result()


def found(client, numbers):
    """Those that can be read. What is read is always right."""
    rows = [(address(each), np.zeros(SIZE, np.uint8)) for each in numbers]
    hits = client.read(Space.PREFIXES, rows, lambda: None).result() or [False] * len(rows)
    for number, (_, row), hit in zip(numbers, rows, hits, strict=True):
        assert np.array_equal(row, content(number)) if hit else not row.any()
    return [number for number, hit in zip(numbers, hits, strict=True) if hit]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ValkeyServer(tmp_path_factory.mktemp("valkey"), PASSWORD, tls=True) as server:
        yield server


class InFolder:
    def __init__(self, folder):
        self.settings, self._folder = {"kv_store": str(folder)}, folder

    def records(self):
        contents = {}
        for path in self._folder.rglob("*.kv"):
            # The client deletes a damaged record in the background.
            with suppress(FileNotFoundError):
                contents[path] = path.read_bytes()
        return contents

    def replace(self, path, data):
        path.write_bytes(data)


class InValkey:
    def __init__(self, server):
        self.settings, self._client, self.replace = server.settings, server.client, server.client.set
        server.client.flushall()

    def records(self):
        return {key: self._client.get(key) for key in self._client.keys()}  # noqa: SIM118


@pytest.fixture(params=["folder", "valkey"])
def place(request, tmp_path):
    return InFolder(tmp_path) if request.param == "folder" else InValkey(request.getfixturevalue("server"))


def test_records_are_shared_only_under_the_same_weights_and_arithmetic(place):
    assert write(connect(**place.settings), [1, 2, 3])
    other = connect(**place.settings)
    assert found(other, [0, 1, 2, 3]) == [1, 2, 3]
    assert other.search([[address(n)] for n in range(1, 9)], 0).result() == set(map(address, [1, 2, 3]))
    assert other.touch([address(0), address(1)]).result() == [False, True]
    assert (other.counts.hits, other.counts.read_bytes, other.counts.errors) == (3, 3 * SIZE, 0)
    for stranger in connect("fp_b", **place.settings), connect(identity="v2 cpu", **place.settings):
        assert (found(stranger, [1, 2, 3]), stranger.counts.errors) == ([], 0)


def test_clearing_takes_these_weights_prefixes_under_any_arithmetic_and_nothing_else(place):
    ours, upgraded = connect(**place.settings), connect(identity="v2 cpu", **place.settings)
    theirs = connect("fp_b", **place.settings)
    assert all(write(each, [1]) for each in (ours, upgraded, theirs))
    assert ours.put(b"snapshot", b"pages", 600).result()
    assert ours.clear().result()
    assert [found(each, [1]) for each in (ours, upgraded, theirs)] == [[], [], [1]]
    assert ours.get(b"snapshot", 5).result() == b"pages"


def test_a_sessions_bytes_are_bounded_can_be_deleted_and_expire(place, monkeypatch):
    client = connect(**place.settings)
    assert all(client.put(key, b"12345", 600).result() for key in (b"long", b"deleted", b"old"))
    assert client.delete([b"deleted"]).result()
    assert [client.get(b"long", 4).result(), client.get(b"deleted", 9).result()] == [None, None]
    assert client.get(b"old", 9).result() == b"12345"
    later = time.time() + 601
    monkeypatch.setattr(records.time, "time", lambda: later)
    assert client.get(b"old", 9).result() is None


def flipped(record, index):
    return record[:index] + bytes([record[index] ^ 1]) + record[index + 1 :]


def test_any_damage_is_a_miss_and_all_of_it_one_line_in_the_log(place):
    client = connect(**place.settings)
    write(client, [2])
    [other] = place.records().values()
    write(client, [1])
    [(name, good)] = [(name, record) for name, record in place.records().items() if record != other]
    damaged = [flipped(good, index) for index in [*range(records.OVERHEAD + 1), len(good) - 1]]
    damaged += [
        good[:1],
        good[: records.OVERHEAD],
        good[:-1],
        good + b"\0",
        good * 40,
        bytes(len(good)),
        other,
    ]
    with capture_logs() as lines:
        for record in damaged:
            place.replace(name, record)
            assert found(client, [1, 2]) == [2]
            wait_until(lambda: name not in place.records())
    assert (len(lines), client.counts.errors) == (1, len(damaged))
    assert client.readable


def test_a_sound_record_of_another_size_or_format_is_a_miss(place, monkeypatch):
    client = connect(**place.settings)
    client.write(Space.PREFIXES, [(address(1), content(1)[:-1])]).result()
    write(client, [2])
    assert found(client, [1, 2]) == [2]
    monkeypatch.setattr(records, "FORMAT_VERSION", records.FORMAT_VERSION + 1)
    assert found(client, [2]) == []


def test_a_record_of_format_1_is_read_as_the_docs_describe_it(tmp_path):
    name = "fp_a/prefixes/" + sha256(b"1 v1 cpu 0 7").hexdigest()
    record = b"TLKV" + struct.pack("<IQQ", 1, SIZE, 0) + content(7).tobytes()
    (path := tmp_path / "tokenloom-kv" / f"{name}.kv").parent.mkdir(parents=True)
    path.write_bytes(xxhash.xxh3_128_digest(name.encode() + record) + record)
    assert found(connect(kv_store=str(tmp_path)), [7]) == [7]


@pytest.mark.parametrize("part", ["key", "identity", "fingerprint"])
def test_no_text_leads_out_of_the_folder(part, tmp_path):
    folder = tmp_path / "outer" / "kv"
    for text in ["..", "../..", "a/../../..", str(tmp_path / "absolute"), "a\0b"]:
        names = {} if part == "key" else {part: text}
        client = connect(kv_store=str(folder), **names)
        # Only the fingerprint is in a path as it is, and a real one is always a word.
        assert bool(client.put(text.encode(), b"kv", 600).result()) == (part != "fingerprint")
        assert bool(client.clear().result()) == (part != "fingerprint")
    outside = {path for path in tmp_path.rglob("*") if not path.is_relative_to(folder / "tokenloom-kv")}
    assert outside == {folder.parent, folder}


def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        write(connect(kv_store=str(tmp_path / "new")), [1])
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_shared_folder_keeps_its_limit_by_dropping_the_least_recently_used(tmp_path):
    (own := tmp_path / "notes.txt").write_bytes(bytes(2 << 20))
    clients = [connect(kv_store=str(tmp_path), kv_store_megabytes=1) for _ in range(2)]
    for number in range(60):
        assert write(clients[number % 2], [number])
        assert clients[0].touch([address(number), address(0)]).result() == [True, True]
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= 1 << 20
    first, *rest = found(clients[1], range(60))
    assert (first, rest) == (0, list(range(60 - len(rest), 60))) and len(rest) >= 16
    assert own.exists()


def test_writers_at_once_and_a_folder_that_is_deleted_cause_no_error(tmp_path):
    clients = [connect(kv_store=str(tmp_path), kv_store_megabytes=1) for _ in range(3)]
    wait_until(lambda: all(client.idle for client in clients))
    shutil.rmtree(tmp_path)

    def churn(client):
        for start in range(0, 60, 6):
            write(client, range(start, start + 6))
            found(client, range(max(0, start - 6), start + 6))
        return client.counts.errors

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(churn, clients)) == [0, 0, 0]


KILLED_WRITER = """
import resource, signal, sys
from pathlib import Path
from tokenloom_executor.cache.tiers.folder import FolderStore
from tokenloom_executor.cache.tiers.store import Record

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
FolderStore(Path(sys.argv[1]), 1 << 20).write([Record(sys.argv[2], b"", memoryview(bytes(50_000)))], None)
"""


def test_a_kill_in_the_middle_of_a_write_leaves_the_old_record_and_its_remains_are_evicted(tmp_path):
    write(client := connect(kv_store=str(tmp_path), kv_store_megabytes=1), [1])
    [path] = tmp_path.rglob("*.kv")
    name = "/".join(path.with_suffix("").parts[-3:])
    killed = subprocess.run([sys.executable, "-B", "-c", KILLED_WRITER, tmp_path, name])
    assert killed.returncode == -signal.SIGXFSZ
    [remains] = tmp_path.rglob("*.kv.*")
    assert (found(client, [1]), client.counts.errors) == ([1], 0)
    write(client, range(2, 40))
    assert not remains.exists()


def recovers(client):
    wait_until(lambda: client.watch() or (client.readable and client.writable))


def test_valkey_full_then_stopped_then_restarted_is_one_line_in_the_log(tmp_path):
    with ValkeyServer(tmp_path) as server, capture_logs() as lines:
        client = connect(timeout=1, **server.settings)
        assert write(client, [1])
        server.client.config_set("maxmemory", 1)
        assert not write(client, [2])
        assert found(client, [1, 2]) == [1]
        assert client.clear().result() and not server.client.dbsize()

        server.process.send_signal(signal.SIGSTOP)
        assert found(client, [1]) == [] and not client.readable
        server.kill()
        assert client.search([[address(1)]], 0).result() is None
        server.start()
        recovers(client)
        assert write(client, [3]) and found(client, [1, 3]) == [3]
    [line] = lines
    assert "maxmemory" in line["cause"] and len(line["cause"]) < 200
    assert client.counts.errors >= 3


def test_a_hung_read_is_answered_at_its_deadline_and_keeps_its_buffer_until_it_returns():
    store, release, finished = DictStore(), threading.Event(), threading.Event()
    client = StoreClient(store, "fp_a", "", 0.01)
    write(client, [1])
    store.trouble = lambda call: call != "read" or release.wait()
    reading = client.read(Space.PREFIXES, [(address(1), np.zeros(SIZE, np.uint8))], finished.set)
    wait_until(lambda: client.watch() or reading.done())
    assert (reading.result(), finished.is_set(), client.readable) == (None, False, False)
    assert client.get(b"any", 1).done()
    release.set()
    wait_until(finished.is_set)


def test_a_store_that_answers_pings_and_fails_its_work_is_asked_ever_less_often(monkeypatch):
    clock, tries = SimpleNamespace(now=0), []
    monkeypatch.setattr(lane, "time", SimpleNamespace(monotonic=lambda: clock.now))
    reads = lane.StoreLane("read", 0, ping=lambda: None, report=lambda _: None)

    def read():
        tries.append(clock.now)
        if len(tries) != 5:
            raise TimeoutError

    while len(tries) < 7:
        reads.watch(1)
        reads.run(read, 1)
        while not reads.idle:
            reads.serve_one()
        clock.now += 0.25
    assert [int(later - earlier) for earlier, later in pairwise(tries)] == [1, 2, 4, 8, 0, 1]


def test_lookups_dont_pile_up_behind_a_store_that_is_slow_but_keeps_its_deadlines(monkeypatch):
    clock, store, lanes = SimpleNamespace(now=0), DictStore(), HandLanes(random.Random(0))
    monkeypatch.setattr(lane, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with lanes.installed:
        client = StoreClient(store, "fp_a", "", timeout=1)

    def slowly(_):
        clock.now += 0.9
        client.watch()

    store.trouble = slowly
    searches = [client.search([[address(number)]], 0) for number in range(50)]
    with capture_logs() as lines:
        while not client.idle:
            lanes.serve_some()
    assert [search.result() for search in searches] == [set()] * 3 + [None] * 47
    assert clock.now < 4 and len(lines) == 1 and client.readable


def test_a_password_may_stand_in_the_url(server):
    url = server.url.replace("//", "//default:p%40ss%20w%2Frd@") + "/3"
    assert write(connect(kv_store=url, kv_store_tls_ca=server.settings["kv_store_tls_ca"]), [1])
    assert server.client.info("keyspace")["db3"]["keys"] == 1


def test_a_wrong_password_authority_or_name_is_logged_at_start_without_the_password(server, tmp_path):
    trusted = {"kv_store_tls_ca": server.settings["kv_store_tls_ca"]}
    cases = {
        "password": {"kv_store": server.url.replace("//", "//:hunter2@"), **trusted},
        "certificate": server.settings | {"kv_store_tls_ca": str(Authority(tmp_path, "other").cert)},
        "mismatch": server.settings | {"kv_store": server.url.replace("localhost", "127.0.0.1")},
    }
    for cause, settings in cases.items():
        with capture_logs() as lines:
            client = connect(**settings)
            wait_until(lambda: lines)
            assert not write(client, [1])
        [line] = lines
        assert cause in line["cause"] and "hunter2" not in str(line) and PASSWORD not in str(line)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(
            ({"kv_store": url}, "--kv-store isn't a URL")
            for url in [
                *("valkey://", "valkey:127.0.0.1", "valkey:/127.0.0.1", "redis://127.0.0.1", "valkey://[::1"),
                *("localhost:6379", "valkey//localhost:6379", "valkey://localhost..:6379"),
                *(
                    f"valkey://:hunter2@127.0.0.1{end}"
                    for end in (":port", ":0", ":65536", "/db", "?a=1", " ")
                ),
                "valkey://:hunter2/@127.0.0.1",
            ]
        ),
        ({"kv_store": "file/below"}, "--kv-store file/below isn't a folder that can be written"),
        ({"kv_store": "file"}, "--kv-store file isn't a folder"),
        ({"kv_store": "folder", "kv_store_password_file": "file"}, "--kv-store-password-file needs"),
        ({"kv_store": "valkey://127.0.0.1", "kv_store_tls_ca": "file"}, "--kv-store-tls-ca needs"),
        ({"kv_store": "valkeys://127.0.0.1", "kv_store_tls_ca": "file"}, "holds no PEM certificate"),
        ({"kv_store": "valkey://127.0.0.1", "kv_store_password_file": "absent"}, "absent can't be read"),
        ({"kv_store": "valkey://127.0.0.1", "kv_store_password_file": "file"}, "file is empty"),
    ],
)
def test_a_mistake_in_the_flags_is_refused_by_name(settings, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("\n")
    with pytest.raises(StartupError, match=words) as refusal:
        open_store(ExecutorSettings(model="toy", **settings))
    assert "hunter2" not in str(refusal.value)

"""The client's TLS and token flags, against `tokenloom up` with both on."""

import signal

import psutil
import pytest

import tokenloom
from tests.support.certificates import Authority
from tests.support.direct_model import DirectModel
from tests.support.processes import START_SECONDS, Service, wait_until


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    authority = Authority(folder, "ca")
    cert, key = authority.issue("localhost")
    (folder / "auth.toml").write_text('admin = ["admin-token"]\n[tenants]\nshop = ["shop-token"]\n')
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert, "--kv-pages", 8]
    with Service("up", tiny_model, *flags, "--auth-file", folder / "auth.toml") as up:
        up.address = f"localhost:{up.port}"
        own_cert, own_key = authority.issue("caller")
        # As Notepad saves it.
        own_cert.write_text(own_cert.read_text(), encoding="utf-8-sig", newline="\r\n")
        tls = tokenloom.Tls(ca=authority.cert, cert=own_cert, key=own_key)
        with tokenloom.Client(up.address, tls=tls) as client:
            client.wait_until_ready(START_SECONDS)
        yield up, ["--ca-file", tls.ca, "--cert-file", tls.cert, "--key-file", tls.key]


def test_each_command_passes_with_its_credentials(run, guarded):
    up, tls = guarded
    assert run("health", up, *tls).exit_code == 0
    assert run("chat", up, *tls, "--token", "shop-token", "--max-tokens", 2, "hi").exit_code == 0
    assert run("stats", up, *tls, "--token", "admin-token").exit_code == 0
    assert (
        run("bench", up, *tls, "--token", "shop-token", "--concurrency", 1, "--output-tokens", 2).exit_code
        == 0
    )


def test_a_probe_on_loopback_names_the_certificates_host(run, guarded):
    up, tls = guarded
    address = f"127.0.0.1:{up.port}"
    assert run("health", address, *tls, "--server-name", "tokenloom.example").exit_code == 1
    assert run("health", address, *tls).exit_code == 1
    assert run("health", address, *tls, "--server-name", "localhost").exit_code == 0


def test_sighup_reaches_the_services_and_ends_none(run, guarded):
    up, tls = guarded
    auth, children = tls[1].with_name("auth.toml"), psutil.Process(up.process.pid).children()
    assert run("models", up, *tls, "--token", "new-token").exit_code == 1
    auth.write_text(auth.read_text() + 'new = ["new-token"]\n')
    up.process.send_signal(signal.SIGHUP)
    wait_until(lambda: run("models", up, *tls, "--token", "new-token").exit_code == 0)
    assert run("chat", up, *tls, "--token", "new-token", "--max-tokens", 2, "hi").exit_code == 0
    assert psutil.Process(up.process.pid).children() == children


def test_the_fingerprint_is_the_same_wherever_it_is_shown(run, guarded, tiny_model):
    up, tls = guarded
    for command in "models", "stats":
        assert (
            DirectModel(tiny_model).model.fingerprint
            in run(command, up, *tls, "--token", "admin-token").stdout
        )


def test_each_missing_credential_is_named(run, guarded):
    up, tls = guarded
    assert "BAD_TOKEN" in run("chat", up, *tls, "hi").stderr
    assert "NOT_ADMIN" in run("stats", up, *tls, "--token", "shop-token").stderr
    assert "TLS flags" in run("health", up).stderr
    assert "TLS flags" in run("health", up, *tls[:2]).stderr
    assert "both a certificate and its key" in run("health", up, *tls[:4]).stderr
    assert "not a PEM file" in run("health", up, "--ca-file", tls[1].with_name("auth.toml")).stderr

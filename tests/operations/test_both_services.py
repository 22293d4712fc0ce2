"""One pair of real services: certificates that are replaced under them, and what only both together do."""

import os
import shutil
import signal
import socket
import ssl
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tokenizers import Tokenizer, processors

from tests.support.calls import bearer, error_info, refusal, request
from tests.support.certificates import Authority
from tests.support.processes import Service, free_port, wait_until
from tests.support.tiny_models import EOS_ID
from tokenloom.v1 import common_pb2, inference_pb2_grpc, session_pb2, session_pb2_grpc
from tokenloom.v1 import inference_pb2 as pb

ADA = bearer("ada")
CONTEXT = 64


def install(authority, folder):
    for source, name in zip(
        [*authority.issue("localhost"), authority.cert], ["cert", "key", "ca"], strict=True
    ):
        shutil.copy(source, folder / name)


def dial(service, authority):
    key_and_cert = [path.read_bytes() for path in reversed(authority.issue("caller"))]
    credentials = grpc.ssl_channel_credentials(authority.cert.read_bytes(), *key_and_cert)
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 100)]
    return grpc.secure_channel(f"localhost:{service.port}", credentials, options)


def accepts(service, authority):
    with dial(service, authority) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return check.future(health_pb2.HealthCheckRequest(), timeout=30).exception() is None


def https_accepts(port, authority):
    context = ssl.create_default_context(cafile=authority.cert)
    context.load_cert_chain(*authority.issue("caller"))
    try:
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname="localhost"
        ) as tls:
            tls.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return tls.recv(4) == b"HTTP"
    except OSError:
        return False


def reload(*services):
    for service in services:
        done = service.log.count("failures=")
        service.process.send_signal(signal.SIGHUP)
        wait_until(lambda service=service, done=done: service.log.count("failures=") > done)


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    folder, http_port = tmp_path_factory.mktemp("reloads"), free_port()
    install(authority := Authority(folder, "first"), folder)
    (folder / "auth").write_text('[tenants]\nada = ["ada"]\n[limits.ada]\nmax_priority = "normal"')
    # As embedding models' tokenizers do, this one ends every text with a token of its own.
    model = shutil.copytree(tiny_model, folder / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", None, [("<|im_end|>", EOS_ID)])
    tokenizer.save(str(model / "tokenizer.json"))

    cert, key, ca = (folder / name for name in ("cert", "key", "ca"))
    serving = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca]
    executor_flags = ["--context-length", CONTEXT, "--threads", 1, *serving]
    # Nothing listens at the proxy's port, so a link that took it would never be made.
    proxied = {name: "" for name in os.environ if name.lower().startswith("no_")}
    proxied |= dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://127.0.0.1:{free_port()}")
    with Service("executor", model, *executor_flags) as executor:
        flags = ["--executor", f"localhost:{executor.port}", "--auth-file", folder / "auth", *serving]
        flags += ["--executor-tls-ca", ca, "--executor-tls-cert", cert, "--executor-tls-key", key]
        with Service("frontend", model, *flags, "--http-port", http_port, env=proxied) as frontend:
            frontend.channel.close()
            frontend.channel = dial(frontend, authority)
            frontend.inference = inference_pb2_grpc.InferenceServiceStub(frontend.channel)
            frontend.wait_ready()
            yield SimpleNamespace(**locals())


def test_a_request_that_the_frontend_refuses_halts_its_queue_like_any_failure(pair):
    page = {"allocate": {"kind": session_pb2.RESOURCE_KIND_KV_PAGE, "handles": [0]}}
    commands = [page | {"priority": common_pb2.PRIORITY_HIGH}, page, {"resume_queue": {}}, page]
    requests = [session_pb2.OpenRequest(id=number, **command) for number, command in enumerate(commands, 1)]
    stub = session_pb2_grpc.SessionServiceStub(pair.frontend.channel)
    reasons = [response.failure.reason for response in stub.Open(iter(requests), metadata=ADA, timeout=60)]
    assert reasons == ["NOT_ALLOWED", "QUEUE_HALTED", "", ""]


def test_embed_keeps_leading_dimensions_and_then_normalizes(pair):
    def embed(**fields):
        asked = pb.EmbedRequest(inputs=[{"text": "the fox"}], **fields)
        return np.array(pair.frontend.inference.Embed(asked, metadata=ADA).embeddings[0].values)

    whole = embed(normalize=False)
    assert embed(dimensions=5, normalize=False) == pytest.approx(whole[:5])
    assert embed(dimensions=5) == pytest.approx(whole[:5] / np.linalg.norm(whole[:5]))
    with pytest.raises(grpc.RpcError) as caught:
        embed(dimensions=len(whole) + 1)
    assert error_info(caught.value).metadata["field"] == "dimensions"


@pytest.mark.parametrize("repeats", [2, 20, 20_000])
def test_embed_truncates_as_the_tokenizer_itself_does(pair, repeats):
    embed, text = pair.frontend.inference.Embed, "the weaver's fox, " * repeats
    pair.tokenizer.enable_truncation(CONTEXT)
    ids = pair.tokenizer.encode(text).ids
    cut = embed(pb.EmbedRequest(inputs=[{"text": text}], truncate=True), metadata=ADA)
    assert (
        cut.embeddings == embed(pb.EmbedRequest(inputs=[{"tokens": {"ids": ids}}]), metadata=ADA).embeddings
    )
    if len(ids) == CONTEXT:
        assert (
            refusal(embed, pb.EmbedRequest(inputs=[{"text": text}]), metadata=ADA)[0][1] == "CONTEXT_OVERFLOW"
        )


def test_sighup_replaces_certificates_on_every_port_and_link(pair):
    services, first, second = (pair.frontend, pair.executor), pair.authority, Authority(pair.folder, "second")

    def accepted(authority):
        return {*(accepts(each, authority) for each in services), https_accepts(pair.http_port, authority)}

    pair.key.write_text("half a key")
    reload(*services)
    assert all("its unencrypted key" in service.log for service in services) and accepted(first) == {True}

    install(second, pair.folder)
    reload(*services)
    assert (accepted(first), accepted(second)) == ({False}, {True})
    assert pair.frontend.inference.Generate(request(), metadata=ADA).choices, "open connections go on"

    pair.executor.process.kill()
    wait_until(lambda: pair.frontend.health() == "NOT_SERVING")
    with Service("executor", pair.model, *pair.executor_flags, port=pair.executor.port):
        assert pair.frontend.wait_ready().inference.Generate(request(), metadata=ADA).choices

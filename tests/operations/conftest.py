from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.certificates import Authority
from tests.support.processes import Service, free_port
from tokenloom.v1 import admin_pb2_grpc, inference_pb2_grpc

AUTH_FILE = """\ufeffadmin = ["root-token"]\r
[tenants]\r
ada = ["ada-token", "ada-spare"]\r
bo = ["bo-token"]\r
"""


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            service = next(a.value.string_value for a in batch.resource.attributes if a.key == "service.name")
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="session")
def guarded(tiny_model, tmp_path_factory):
    """Both real services, with mutual TLS on both hops, tokens, metrics and traces."""
    folder = tmp_path_factory.mktemp("guarded")
    public, private = Authority(folder, "public"), Authority(folder, "private")
    (folder / "auth.toml").write_text(AUTH_FILE, newline="")
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    tracing = ["--otlp-endpoint", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"]
    server.start()

    def serving(authority):
        cert, key = authority.issue("localhost")
        # As an editor on Windows would save it.
        cert.write_bytes(b"\xef\xbb\xbf" + cert.read_bytes().replace(b"\n", b"\r\n"))
        return ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert, *tracing]

    def dial(service, trusted, signer):
        identity = [path.read_bytes() for path in reversed(signer.issue("caller"))] if signer else []
        credentials = grpc.ssl_channel_credentials(trusted.cert.read_bytes(), *identity)
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        return grpc.secure_channel(f"localhost:{service.port}", credentials, options)

    env, metrics_port = {"OTEL_BSP_SCHEDULE_DELAY": "100"}, free_port()
    with Service("executor", tiny_model, "--kv-pages", 64, *serving(private), env=env) as executor:
        cert, key = private.issue("frontend")
        flags = [
            *("--executor", f"localhost:{executor.port}", "--executor-tls-ca", private.cert),
            *("--executor-tls-cert", cert, "--executor-tls-key", key),
            *("--auth-file", folder / "auth.toml", "--metrics-port", metrics_port, "--log-level", "debug"),
        ]
        with Service("frontend", tiny_model, *flags, *serving(public), env=env) as frontend:
            frontend.channel.close()
            frontend.channel = dial(frontend, public, public)
            frontend.inference = inference_pb2_grpc.InferenceServiceStub(frontend.channel)
            frontend.admin = admin_pb2_grpc.AdminServiceStub(frontend.channel)
            yield SimpleNamespace(
                frontend=frontend.wait_ready(),
                executor=executor,
                public=public,
                private=private,
                dial=dial,
                spans=collector.spans,
                metrics_port=metrics_port,
            )
    server.stop(None)

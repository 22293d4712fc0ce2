import grpc
import pytest
import structlog
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.calls import bearer, read_all, refusal, request
from tests.support.certificates import Authority
from tests.support.processes import free_port
from tokenloom.v1 import admin_pb2, inference_pb2, session_pb2, session_pb2_grpc
from tokenloom_common import transport
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.tls import ExecutorCertificates, ServerCertificates
from tokenloom_frontend.core.access import Access

METHODS = [
    method
    for module in (admin_pb2, inference_pb2, session_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


def answers_health(channel):
    with channel:
        try:
            return bool(
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
            )
        except grpc.RpcError:
            return False


def reason_for(channel, method, metadata):
    """Of an empty request."""
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    return read_all(call(iter([b""]), metadata=metadata, timeout=30))[1]


def test_each_hop_admits_only_its_own_authoritys_certificates(guarded):
    hops = [
        (guarded.frontend, guarded.public, guarded.private),
        (guarded.executor, guarded.private, guarded.public),
    ]
    for service, own, other in hops:
        assert answers_health(guarded.dial(service, own, own))
        assert not answers_health(guarded.dial(service, own, other))
        assert not answers_health(guarded.dial(service, own, None))
        assert not answers_health(grpc.insecure_channel(service.address))


def test_every_rpc_needs_a_token_and_admin_rpcs_an_admins(guarded):
    channel = guarded.frontend.channel
    for method in METHODS:
        for metadata in (
            [],
            bearer("guess"),
            bearer("ada-toke"),
            bearer(""),
            [("authorization", "ada-token")],
        ):
            assert reason_for(channel, method, metadata) == "BAD_TOKEN", method.name
        is_admin = method.containing_service.name == "AdminService"
        assert (reason_for(channel, method, bearer("ada-token")) == "NOT_ADMIN") == is_admin
        assert reason_for(channel, method, bearer("root-token")) not in ("BAD_TOKEN", "NOT_ADMIN")
    assert refusal(guarded.frontend.inference.Generate, request())[0] == ("UNAUTHENTICATED", "BAD_TOKEN")
    assert guarded.frontend.health() == "SERVING"

    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
    assert read_all(reflect(iter(listing))) == ([], "BAD_TOKEN")
    assert next(reflect(iter(listing), metadata=bearer("bo-token"))).list_services_response.service
    for token in ("ada-toke", "bo-token", "root-token", "guess"):
        assert token not in guarded.frontend.log + guarded.executor.log


def test_tenants_and_salts_share_no_cached_prefix(guarded):
    def cached(token, salt=""):
        asked = request(range(100, 170), 1, cache_salt=salt)
        return guarded.frontend.inference.Generate(asked, metadata=bearer(token)).usage.cached_tokens

    assert [cached("ada-token"), cached("ada-spare")] == [0, 70]
    assert [cached("bo-token"), cached("root-token"), cached("ada-token", "salt")] == [0, 0, 0]
    guarded.frontend.admin.ClearPrefixCache(
        admin_pb2.ClearPrefixCacheRequest(), metadata=bearer("root-token")
    )
    assert cached("ada-token") == 0


def test_tenants_share_no_snapshot(guarded):
    def last_failure(token, *commands):
        requests = [
            session_pb2.OpenRequest(id=number, **command) for number, command in enumerate(commands, 1)
        ]
        stub = session_pb2_grpc.SessionServiceStub(guarded.frontend.channel)
        return list(stub.Open(iter(requests), metadata=bearer(token), timeout=60))[-1].failure.reason

    page = {"kind": session_pb2.RESOURCE_KIND_KV_PAGE, "handles": [0]}
    fill = {"inputs": [{"tokens": {"ids": [5, 6]}}], "kv_pages": [0], "last_page_len": 2}
    export = {"export_snapshot": {"name": "notes", "resources": page}}
    assert not last_failure("ada-token", {"allocate": page}, {"forward": fill}, export)
    for command in (
        {"start": {"near_snapshot": "notes"}},
        {"import_snapshot": {"name": "notes"}},
        {"drop_snapshot": {"name": "notes"}},
    ):
        assert last_failure("bo-token", command) == "SNAPSHOT"
        assert not last_failure("ada-spare", command)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "holds no token"),
        ('[tenants]\nada = ["hush"', "Unclosed array"),
        ('[tenants]\nada = "hush"', "tenant 'ada' must be a list"),
        ('[tenants]\nada = ["hush now"]', "no spaces"),
        ('[tenants]\nada = [""]', "must be a list of tokens"),
        ('[tenants]\nada = ["hush"]\nbo = ["hush"]', "share a token"),
        ('[tenants]\nada = ["a"]\nadmin = ["hush"]', "above the .tenants. line"),
        ('admins = ["hush"]', "may hold only"),
        ('[tenants]\nada = ["a"]\n[limits.adda]\nweight = 2', "limits.adda must be a table, named for one"),
        ('[tenants]\nada = ["a"]\n[limits.ada]\nbo = ["hush"]', "limits.ada has no 'bo', only weight"),
        ('[tenants]\nada = ["a"]\n[limits.ada]\nweight = 0', "limits.ada.weight: .*greater"),
        ('[tenants]\nada = ["a"]\n[limits.ada]\nweight = nan', "limits.ada.weight: .*finite"),
        ('[tenants]\nada = ["a"]\n[limits.ada]\nmax_requests = true', "max_requests: .*integer"),
        ('[tenants]\nada = ["a"]\n[limits.ada]\nmax_priority = "hush"', "max_priority: .*'low'"),
        ('[tenants]\nada = ["a"]\n[limits.ada]\nadapters = "hush"', "adapters: .*list"),
    ],
)
def test_a_bad_auth_file_is_refused_without_quoting_a_token(tmp_path, content, complaint):
    path = tmp_path / "auth.toml"
    path.write_text(content)
    with pytest.raises(StartupError, match=complaint) as caught:
        Access(str(path))
    assert "hush" not in str(caught.value).replace(str(path), "")


def test_bad_tls_files_are_named(tmp_path):
    authority = Authority(tmp_path, "authority")
    (cert, key), (_, other_key) = (map(str, authority.issue(host)) for host in ("one", "two"))
    for flags, complaint in [
        ({"tls_cert": cert}, "--tls-cert and --tls-key must be given together"),
        ({"tls_client_ca": cert}, "--tls-client-ca needs"),
        ({"tls_cert": cert, "tls_key": other_key}, "a PEM certificate and its unencrypted key"),
        ({"tls_cert": cert, "tls_key": key + "x"}, "--tls-key .* can't be read"),
        ({"tls_cert": cert, "tls_key": key, "tls_client_ca": key}, "holds no PEM certificate"),
        ({"executor_tls_cert": cert, "executor_tls_key": key}, "needs --executor-tls-ca"),
    ]:
        settings = FrontendSettings(model="m", **flags)
        with pytest.raises(StartupError, match=complaint):
            ServerCertificates(settings), ExecutorCertificates(settings)


@pytest.mark.parametrize(
    ("host", "has_tokens", "warning"),
    [("localhost", False, None), ("0.0.0.0", False, "no protection"), ("0.0.0.0", True, "in the clear")],
)
def test_listening_beyond_loopback_unprotected_warns(host, has_tokens, warning):
    class Unstarted:
        def add_insecure_port(self, address):
            pass

    settings = FrontendSettings(model="m", host=host, port=free_port())
    with structlog.testing.capture_logs() as logs:
        transport.listen(Unstarted(), settings, ServerCertificates(settings), has_tokens)
    assert [warning in entry["event"] for entry in logs] == ([True] if warning else [])

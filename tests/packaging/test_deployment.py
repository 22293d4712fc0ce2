"""compose.yaml and the Kubernetes manifests: valid, and their own commands serve as local processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import grpc
import kubernetes_validate
import openai
import pytest
import yaml
from typer.testing import CliRunner

import tokenloom
from tests.support.certificates import Authority
from tests.support.fake_service import FakeService
from tests.support.processes import START_SECONDS, TOKENLOOM, free_port
from tests.support.tools import ROOT, output_of, tool
from tokenloom_cli.main import app


class Localizer:
    """Moves a container's command to loopback, free ports and the CPU."""

    def __init__(self, executor_host):
        self.ports = {port: str(free_port()) for port in ("50051", "50052", "8000", "9464")}
        self._words = {
            **self.ports,
            "0.0.0.0": "127.0.0.1",
            f"={executor_host}:": "=127.0.0.1:",
            "=cuda": "=cpu",
        }

    def __call__(self, arguments):
        pattern = "|".join(map(re.escape, self._words))
        local = [re.sub(pattern, lambda found: self._words[found[0]], word) for word in arguments]
        assert all(host == "127.0.0.1" for word in local for host in re.findall(r"=(.*):\d+$", word)), local
        return [*TOKENLOOM, *local]


@contextlib.contextmanager
def running(commands, environment):
    """Both services must exit with 0 on SIGTERM."""
    processes = [subprocess.Popen(command, env={**os.environ, **environment}) for command in commands]
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
        statuses = [process.wait(60) for process in processes]
    assert statuses == [0, 0]


def serves(port):
    with tokenloom.Client(f"127.0.0.1:{port}") as client:
        client.wait_until_ready(START_SECONDS)
        return client.generate("the", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


def serves_http(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as client:
        [model] = client.models.list()
        chat = [{"role": "user", "content": "the"}]
        answer = client.chat.completions.create(model=model.id, messages=chat, max_completion_tokens=1)
        return answer.usage.completion_tokens == 1


def compose(*flags, **environment):
    command = [tool("docker-compose"), *flags, "config", "--format", "json"]
    return json.loads(output_of(*command, env={"PATH": os.environ["PATH"], **environment}))["services"]


def test_the_compose_commands_serve_and_pass_their_health_checks(tiny_model):
    services = compose(TOKENLOOM_MODEL=str(tiny_model))
    assert set(services) == {"frontend", "executor"}
    localize = Localizer("executor")
    checks = []
    for service in services.values():
        assert service["healthcheck"]["test"][:2] == ["CMD", "tokenloom"]
        checks.append(localize(service["healthcheck"]["test"][2:]))
    environment = {name: value for name, value in services["frontend"]["environment"].items() if value}
    with running([localize(service["command"]) for service in services.values()], environment):
        assert serves(localize.ports[str(services["frontend"]["ports"][0]["target"])])
        assert serves_http(localize.ports[str(services["frontend"]["ports"][1]["target"])])
        assert [output_of(*check) for check in checks] == ["SERVING\n"] * 2


def test_the_gpu_variant_and_the_monitoring_profile_name_what_exists():
    services = compose("-f", "compose.yaml", "-f", "compose.gpu.yaml", "--profile", "monitoring")
    assert services["executor"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    stages = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    for name in "frontend", "executor":
        [stage] = [s for s in stages if s.startswith(f"base AS {services[name]['build']['target']}\n")]
        assert f"--group {name}" in stage and "USER 10001" in stage
    [scrapes], [dashboards] = services["prometheus"]["volumes"], services["grafana"]["volumes"]
    assert (ROOT / dashboards["source"] / "dashboards").is_dir()
    [target] = yaml.safe_load((ROOT / scrapes["source"]).read_text())["scrape_configs"][0]["static_configs"][
        0
    ]["targets"]
    host, port = target.split(":")
    assert f"--metrics-port={port}" in services[host]["command"]


def render(folder):
    documents = yaml.safe_load_all(output_of(tool("kustomize"), "build", folder))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


@pytest.fixture(scope="module")
def manifests():
    return render("deploy/kubernetes")


def test_the_manifests_fit_the_kubernetes_schemas(manifests):
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.30", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**manifests["Service", "tokenloom"], "spek": {}}, "1.30", strict=True)


def test_the_kubernetes_commands_serve_and_pass_their_probes(manifests, tiny_model):
    localize = Localizer("tokenloom-executors")
    containers = []
    for role, service_name in ("frontend", "tokenloom"), ("executor", "tokenloom-executors"):
        pod = manifests["Deployment", f"tokenloom-{role}"]["spec"]["template"]
        containers.append(container := pod["spec"]["containers"][0])
        service = manifests["Service", service_name]["spec"]
        assert service["selector"] == pod["metadata"]["labels"]
        assert f"--port={service['ports'][0]['port']}" in container["args"]
        environment = manifests["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        assert (
            pod["spec"]["terminationGracePeriodSeconds"] > float(environment["TOKENLOOM_DRAIN_SECONDS"]) + 5
        )
    environment = {**environment, "TOKENLOOM_MODEL": str(tiny_model)}
    with running([localize(container["args"]) for container in containers], environment):
        grpc_port, http_port = (
            str(each["port"]) for each in manifests["Service", "tokenloom"]["spec"]["ports"]
        )
        assert serves(localize.ports[grpc_port]) and serves_http(localize.ports[http_port])
        for container in containers:
            probe = ["health", f"--address=127.0.0.1:{container['readinessProbe']['grpc']['port']}"]
            assert output_of(*localize(probe)) == "SERVING\n"


@pytest.mark.parametrize(
    ("role", "service_name"), [("frontend", "tokenloom"), ("executor", "tokenloom-executors")]
)
def test_with_tls_the_probes_pass_on_a_certificate_that_names_the_service(tmp_path, role, service_name):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    (path := folder / "kustomization.yaml").write_text(
        path.read_text().replace("# components:", "components:")
    )
    manifests = render(folder)
    kubernetes_validate.validate(
        deployment := manifests["Deployment", f"tokenloom-{role}"], "1.30", strict=True
    )
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    settings = manifests["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    assert any(settings["TOKENLOOM_TLS_KEY"].startswith(m["mountPath"]) for m in container["volumeMounts"])
    assert [variable["name"] for variable in container["env"]] == ["HF_TOKEN"]
    probes = [
        probe for name, probe in container.items() if name.endswith("Probe") and "tcpSocket" not in probe
    ]
    assert probes and not any("grpc" in probe for probe in probes)

    authority = Authority(tmp_path, "ca")
    cert, key = authority.issue(service_name)
    port = manifests["Service", service_name]["spec"]["ports"][0]["port"]
    with FakeService(grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])) as service:
        local = {
            f"--address=127.0.0.1:{port}": f"--address={service.address}",
            f"--ca-file={settings['TOKENLOOM_EXECUTOR_TLS_CA']}": f"--ca-file={authority.cert}",
        }
        for probe in probes:
            program, *words = probe["exec"]["command"]
            assert program == "tokenloom" and local.keys() <= set(words)
            assert CliRunner().invoke(app, [local.get(word, word) for word in words]).stdout == "SERVING\n"

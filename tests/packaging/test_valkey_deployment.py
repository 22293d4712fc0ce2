"""The Valkey of compose.yaml and of the Kubernetes component: valid, and its command serves an executor."""

import shutil
import subprocess

import kubernetes_validate
import valkey

from tests.packaging.test_deployment import compose, render
from tests.support.processes import free_port, wait_until
from tests.support.tools import ROOT, tool
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.tiers.opening import open_store


def assert_serves(command, url, host, folder, **settings):
    """Runs the server's own command on loopback, and reaches it as an executor would."""
    program, *words = command
    assert url == f"valkey://{host}:{words[words.index('--port') + 1]}"
    words[words.index("--port") + 1] = port = str(free_port())
    store = open_store(ExecutorSettings(model="any", kv_store=f"valkey://127.0.0.1:{port}", **settings))

    def answers():
        try:
            return store._client.config_get("maxmemory-policy", "save")
        except valkey.ConnectionError:
            return None

    with subprocess.Popen([tool(program), *words, "--bind", "127.0.0.1"], cwd=folder) as server:
        try:
            assert wait_until(answers) == {"maxmemory-policy": "allkeys-lru", "save": ""}
        finally:
            server.kill()


def test_the_compose_profile_gives_the_executor_alone_a_store(tmp_path):
    url = "valkey://valkey:6379"
    assert (
        f"TOKENLOOM_KV_STORE={url} docker compose --profile valkey up" in (ROOT / "compose.yaml").read_text()
    )
    services = compose("--profile", "valkey", "--profile", "monitoring", TOKENLOOM_KV_STORE=url)
    [network] = services["valkey"]["networks"]
    assert {name for name, each in services.items() if network in each["networks"]} == {"executor", "valkey"}
    assert services["executor"]["networks"].keys() >= services["frontend"]["networks"].keys()
    assert "ports" not in services["valkey"]
    url = services["executor"]["environment"]["TOKENLOOM_KV_STORE"]
    assert_serves(services["valkey"]["command"], url, "valkey", tmp_path)


def test_the_kubernetes_component_gives_executors_a_store_and_its_password(tmp_path):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    (path := folder / "kustomization.yaml").write_text(
        path.read_text().replace("# components:", "components:")
    )
    manifests = render(folder)
    for kind in "Deployment", "Service", "NetworkPolicy":
        kubernetes_validate.validate(manifests[kind, "tokenloom-valkey"], "1.30", strict=True)
    server, executor = (
        manifests["Deployment", f"tokenloom-{name}"]["spec"]["template"] for name in ("valkey", "executor")
    )
    assert manifests["Service", "tokenloom-valkey"]["spec"]["selector"] == server["metadata"]["labels"]
    [rule] = manifests["NetworkPolicy", "tokenloom-valkey"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": executor["metadata"]["labels"]}}]

    [container], [client] = server["spec"]["containers"], executor["spec"]["containers"]
    [variable] = container["env"]
    secret = variable["valueFrom"]["secretKeyRef"]
    [volume] = (v for v in executor["spec"]["volumes"] if v.get("secret") == {"secretName": secret["name"]})
    [mount] = (each["mountPath"] for each in client["volumeMounts"] if each["name"] == volume["name"])
    settings = manifests["ConfigMap", client["envFrom"][0]["configMapRef"]["name"]]["data"]
    assert settings["TOKENLOOM_KV_STORE_PASSWORD_FILE"] == f"{mount}/{secret['key']}"

    (password := tmp_path / "password").write_text("sesame")
    words = [
        word.replace(f"$({variable['name']})", "sesame") for word in container["command"] + container["args"]
    ]
    url = settings["TOKENLOOM_KV_STORE"]
    assert_serves(words, url, "tokenloom-valkey", tmp_path, kv_store_password_file=str(password))

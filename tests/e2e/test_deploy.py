"""What the files in deploy/ assume of the server."""

import re
import subprocess
import tomllib
from http.client import HTTPConnection

import pytest
import yaml
from paths import BIN, DRAFT, ROOT

DEPLOY = ROOT / "deploy"


@pytest.fixture(autouse=True)
def _cpu_only(backend):
    if backend.name != "cpu":
        pytest.skip("deployment is tested with the CPU back end")


def test_systemd_accepts_the_unit_and_rates_its_sandbox(tmp_path):
    unit = tmp_path / "kdtree.service"
    text = (DEPLOY / unit.name).read_text()
    unit.write_text(text.replace("ExecStart=", f"ExecStart={BIN}/"))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # An unknown setting is only a warning.
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr
    rate = ["systemd-analyze", "security", "--offline=yes", "--threshold=25", unit]
    assert subprocess.run(rate, capture_output=True).returncode == 0


def test_the_unit_does_not_restart_a_server_whose_config_is_wrong(serve, tmp_path):
    final = re.search(r"RestartPreventExitStatus=(\d+)", (DEPLOY / "kdtree.service").read_text())
    (tmp_path / "kdtree.conf").write_text("no-such-setting = 1")
    for flags in ({"config": tmp_path / "kdtree.conf"}, {"model": tmp_path}):
        with serve(**flags) as server:
            assert server.wait_for_exit() == int(final[1])


def test_the_pod_config_starts_a_server_that_passes_every_probe(serve, tmp_path):
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes/deployment.yaml").read_text()))
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    paths = [
        container[f"{kind}Probe"]["httpGet"]["path"]
        for kind in ("startup", "readiness", "liveness")
    ]
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["kdtree"]
    paths.append(compose["healthcheck"]["test"][-1].removeprefix("http://127.0.0.1:8000"))

    config = DEPLOY / "kubernetes/kdtree.conf"
    (tmp_path / "keys").write_text("key")
    own = {"draft_model": DRAFT, "api_key_file": tmp_path / "keys", "kv_offloading_size": 0}
    with serve(config=config, **own) as server:
        for path in paths:
            connection = HTTPConnection(server.http_address, timeout=60)
            connection.request("GET", path)
            assert connection.getresponse().status == 200, path
            connection.close()

    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    drain = tomllib.loads(config.read_text())["shutdown-timeout"]
    assert pause + drain < pod["terminationGracePeriodSeconds"]

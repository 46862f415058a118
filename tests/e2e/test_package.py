"""`cmake --install` and the Debian package, each into a folder of its own."""

import os
import subprocess

import pytest
from api import request
from paths import BIN, ROOT
from server_process import Server

BUILD = BIN.parent
PROMPT = "class Stack:"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def _cpu_only(backend):
    if backend.name != "cpu":
        pytest.skip("packaging is tested with the CPU back end")


@pytest.fixture(scope="module")
def expected(off):
    return off.generate(request(PROMPT, max_tokens=16)).text


def serve_example(prefix):
    example = prefix / "share/kdtree/tiny-kimi"
    return Server(
        program=prefix / "bin/kdtree-server",
        model=example / "target",
        draft_model=example / "draft",
        device="cpu",
        kv_cache_tokens=4096,
    )


def test_another_project_calls_the_installed_server_with_the_installed_library(tmp_path, expected):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    for file in prefix.glob("lib*/**/cmake/kdtree/*"):
        assert str(ROOT) not in file.read_text()

    build = tmp_path / "build"
    source = ROOT / "tests/e2e/consumer"
    run("cmake", "-S", source, "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    with serve_example(prefix) as server:
        assert run(build / "consumer", server.address, PROMPT) == expected


def test_the_debian_package_serves_and_an_upgrade_keeps_config_and_keys(tmp_path, expected):
    if os.geteuid() != 0:
        pytest.skip("dpkg and systemd-sysusers need root, even for a folder")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("kdtree_*.deb")
    assert "libgrpc++" in run("dpkg-deb", "--field", package, "Depends")

    root = tmp_path / "root"
    for folder in ("etc", "var/lib/dpkg"):
        (root / folder).mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", f"--log={tmp_path}/log", "--force-script-chrootless,depends"]
    run(*dpkg, "--install", package)
    assert "kdtree:" in (root / "etc/passwd").read_text()
    assert (root / "usr/include/kdtree/v1/inference.proto").exists()
    licenses = root / "usr/share/doc/kdtree/licenses/xgrammar"
    assert "Apache License" in (licenses / "LICENSE").read_text()
    assert "XGrammar Contributors" in (licenses / "NOTICE").read_text()
    assert "Redistributions in binary form" in (licenses / "LICENSE.picojson").read_text()
    with serve_example(root / "usr") as server:
        flags = ["--max-tokens=16", "--temperature=0", "--target", server.address]
        assert run(root / "usr/bin/kdtree", "generate", PROMPT, *flags) == expected

    config, keys = root / "etc/kdtree/kdtree.conf", root / "etc/kdtree/api-keys"
    assert config.read_text() == (ROOT / "deploy/kdtree.conf").read_text()
    config.write_text("mine")
    keys.write_text("secret")
    # dpkg runs the same steps for a version that it has as for a newer one.
    for step in (["--install", package], ["--remove", "kdtree"]):
        run(*dpkg, *step)
        assert (config.read_text(), keys.read_text()) == ("mine", "secret")
    run(*dpkg, "--purge", "kdtree")
    assert (config.exists(), keys.exists(), (root / "usr/bin/kdtree").exists()) == (
        False,
        True,
        False,
    )

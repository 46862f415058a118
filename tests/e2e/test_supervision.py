"""What a supervisor sees: the probes, and systemd's notifications."""

import os
import signal
import socket
import threading
import time

import pytest
from api import request
from web import Metrics, ask, eventually

WATCHDOG_SECONDS = 0.2


@pytest.fixture
def notices(monkeypatch, tmp_path):
    """Plays systemd for the servers that start from now on, and lists what they say."""
    heard = []
    path = str(tmp_path / "notify")
    monkeypatch.setenv("NOTIFY_SOCKET", path)
    monkeypatch.setenv("WATCHDOG_USEC", str(int(WATCHDOG_SECONDS * 1e6)))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(path)

        def listen():
            while notice := inbox.recv(4096):
                heard.append(notice.decode())

        listener = threading.Thread(target=listen)
        listener.start()
        yield heard
        inbox.sendto(b"", path)
        listener.join()


def probe(address):
    """Liveness, readiness, and readiness as a metric."""
    statuses = [ask(address, path).status for path in ("/health/live", "/health")]
    return (*statuses, Metrics(address)("kdtree_ready"))


def await_ping(notices):
    before = notices.count("WATCHDOG=1")
    eventually(lambda: notices.count("WATCHDOG=1") > before)


def test_4_8_from_loading_to_draining(serve, notices, tmp_path):
    """The load lasts until the test starts the second machine."""
    (tmp_path / "secret").write_text("5f1d7c0e9a2b4c68d3e1")
    flags = {"device": "cpu", "nnodes": 2, "rank_secret_file": tmp_path / "secret"}
    flags |= {"max_model_len": 4096, "max_num_seqs": 1}
    with serve(master_port=0, shutdown_timeout=3600, **flags) as leader:
        address = leader.wait_for_log(r"http://(\S+); ")[1]
        port = leader.wait_for_log(r"leading 2 ranks from \S+:(\d+)")[1]
        assert probe(address) == (200, 503, 0)
        eventually(lambda: len(notices) >= 2)
        assert set(notices) == {"EXTEND_TIMEOUT_USEC=30000000"}

        with serve(master_port=port, node_rank=1, **flags):
            eventually(lambda: notices.count("READY=1") == 2)
            assert probe(address) == (200, 200, 1)
            endless = leader.client.stream(request("import os\n", ignore_eos=True))
            next(endless)
            leader.process.terminate()
            eventually(lambda: "EXTEND_TIMEOUT_USEC=3630000000" in notices)
            assert "STOPPING=1" in notices
            assert probe(address) == (200, 503, 0)
            endless.cancel()
            assert leader.wait_for_exit() == 0


def test_5_2_the_watchdog_goes_hungry_while_a_step_is_stuck(serve_processes, notices):
    with serve_processes(2, max_model_len=4096, step_timeout=3600) as server:
        follower = int(server.wait_for_log(r"started rank 1 as process (\d+)")[1])
        await_ping(notices)  # While idle,
        assert notices.count("READY=1") == 1
        stream = server.client.stream(request("import os\n", ignore_eos=True))
        next(stream)
        await_ping(notices)  # and while decoding.

        def is_silent():
            before = len(notices)
            time.sleep(5 * WATCHDOG_SECONDS)
            return len(notices) == before

        os.kill(follower, signal.SIGSTOP)
        eventually(is_silent)
        assert ask(server.http_address, "/health/live").status == 200
        os.kill(follower, signal.SIGCONT)
        await_ping(notices)


def test_5_4_a_model_that_cannot_load_is_never_ready(serve, notices, tmp_path):
    with serve(model=tmp_path) as server:
        assert server.wait_for_exit() == 2
    assert "READY=1" not in notices

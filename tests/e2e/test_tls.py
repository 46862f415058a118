"""TLS and mutual TLS, on both protocols and in the `kdtree` command."""

import ssl
import subprocess
from contextlib import closing

import grpc
import pytest
from api import Client, request
from paths import BIN
from web import ask, connect, send, when_clean

COMPLETION = {"prompt": "import os", "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A folder of NAME.pem and NAME.key, as Windows would save them."""
    folder = tmp_path_factory.mktemp("pki")

    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    def issue(name, flags):
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout {name}.key"
        openssl(f"req -x509 {key} -subj /CN={name} -out {name}.pem {flags}")

    for authority in ("ours", "theirs"):
        issue(authority, "-addext keyUsage=keyCertSign")
    leaf = "-addext basicConstraints=CA:FALSE -CA {0}.pem -CAkey {0}.key".format
    issue("server", f"{leaf('ours')} -addext subjectAltName=IP:127.0.0.1")
    issue("client", leaf("ours"))
    issue("stranger", leaf("theirs"))
    openssl("pkey -in server.key -aes256 -passout pass:secret -out locked.key")
    openssl("x509 -in server.pem -signkey server.key -days -1 -out expired.pem")
    for name in ("server.pem", "server.key", "ours.pem"):
        text = (folder / name).read_text()
        (folder / f"windows-{name}").write_text(f"\ufeff{text}\n", newline="\r\n")
    return folder


@pytest.fixture(scope="module")
def secured(serve, pki):
    """A server with TLS, and one with mutual TLS."""
    own = {"ssl_certfile": pki / "windows-server.pem", "ssl_keyfile": pki / "windows-server.key"}
    with (
        serve(max_model_len=4096, **own) as one_way,
        serve(ssl_ca_certs=pki / "windows-ours.pem", **own) as mutual,
    ):
        yield one_way, mutual


def over_grpc(server, pki, name=None):
    own = [(pki / f"{name}.{kind}").read_bytes() for kind in ("key", "pem") if name]
    tls = grpc.ssl_channel_credentials((pki / "ours.pem").read_bytes(), *own)
    return Client(server.address, tls=tls).generate(request("import os", max_tokens=8)).text


def context(pki, name=None):
    tls = ssl.create_default_context(cafile=pki / "ours.pem")
    if name:
        tls.load_cert_chain(pki / f"{name}.pem", pki / f"{name}.key")
    return tls


def over_https(server, pki, name=None):
    return ask(server.http_address, "/v1/completions", COMPLETION, context(pki, name))


def test_both_protocols_speak_only_tls(secured, pki):
    server, _ = secured
    assert over_https(server, pki).json()["choices"][0]["text"] == over_grpc(server, pki) != ""
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        server.client.info()
    with pytest.raises(ConnectionError):
        ask(server.http_address, "/health")


def test_large_bodies_and_refusals_pass_through_tls(secured, pki):
    def status_of(size):
        body = b'{"prompt": "x"}'.ljust(size)
        return ask(secured[0].http_address, "/tokenize", body, context(pki)).status

    assert (status_of(1 << 20), status_of((32 << 20) + 1)) == (200, 413)


def test_4_1_closing_a_tls_connection_cancels_its_request(secured, pki):
    address = secured[0].http_address
    with closing(connect(address, context(pki))) as connection:
        endless = {"prompt": "x", "max_tokens": 4000, "n": 100, "ignore_eos": True}
        send(connection, "/v1/completions", endless)
        connection.sock.setblocking(False)
        with pytest.raises(OSError):  # It says goodbye, and does not wait for ours.
            connection.sock.unwrap()
        metrics = when_clean(address, context(pki))
    assert metrics("kdtree_requests_total", protocol="http", status="CANCELLED") == 1


def test_mutual_tls_serves_only_our_authoritys_clients(secured, pki):
    _, server = secured
    text = over_grpc(server, pki, "client")
    assert over_https(server, pki, "client").json()["choices"][0]["text"] == text
    for name in (None, "stranger"):
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            over_grpc(server, pki, name)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        over_https(server, pki, "stranger")
    refusal = over_https(server, pki)
    assert refusal.status == 403
    assert "client certificate" in refusal.json()["error"]["message"]
    for probe in ("/health", "/health/live", "/metrics"):
        assert ask(server.http_address, probe, tls=context(pki)).status == 200


def test_the_command_checks_the_server_and_shows_a_certificate(secured, pki):
    def status_of(server, flags):
        command = [BIN / "kdtree", "generate", "x", "--max-tokens=2", "--target", server.address]
        return subprocess.run([*command, *flags.split()], cwd=pki, timeout=120).returncode

    one_way, mutual = secured
    assert status_of(one_way, "--ssl-ca-certs windows-ours.pem") == 0
    for untrusting in ("", "--ssl", "--ssl-ca-certs theirs.pem"):
        assert status_of(one_way, untrusting) == 1
    trusting = "--ssl-ca-certs ours.pem "
    assert status_of(mutual, trusting) == 1
    assert status_of(mutual, trusting + "--ssl-certfile client.pem --ssl-keyfile client.key") == 0
    assert status_of(mutual, trusting + "--ssl-certfile client.pem --ssl-keyfile ours.key") == 2


def test_the_load_test_shows_a_certificate_on_both_protocols(secured, pki):
    _, server = secured
    command = [BIN / "kdtree", "bench", "--conversations=2", "--prompt-tokens=8", "--max-tokens=2"]
    command += ["--concurrency=1", "--ssl-ca-certs=ours.pem"]
    command += ["--ssl-certfile=client.pem", "--ssl-keyfile=client.key"]
    for place in (f"--target={server.address}", f"--url=https://{server.http_address}/v1"):
        subprocess.run([*command, place], cwd=pki, timeout=120, check=True)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"certfile": "server.key"}, "server.key: holds no certificate"),
        ({"certfile": "expired.pem"}, "expired.pem: has expired"),
        ({"keyfile": "client.key"}, "client.key: is not the key of"),
        ({"keyfile": "locked.key"}, "passphrase"),
        ({"ca_certs": "ours.key"}, "ours.key: holds no certificate"),
        ({"keyfile": None}, "--ssl-certfile requires --ssl-keyfile"),
        ({"certfile": None, "keyfile": None, "ca_certs": "ours.pem"}, "requires --ssl-certfile"),
    ],
)
def test_bad_files_stop_the_server(files, complaint, serve, pki):
    files = {"certfile": "server.pem", "keyfile": "server.key", **files}
    with serve(**{f"ssl_{flag}": pki / name for flag, name in files.items() if name}) as server:
        assert server.wait_for_exit() == 2
    assert complaint in server.log

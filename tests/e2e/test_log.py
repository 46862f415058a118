"""One line for each request, with its id and without its text."""

import json
import re

import grpc
import pytest
from api import Client, join, request
from web import ask, eventually, when_clean

SECRET = "hunter2"


def line_for(server, request_id):
    """The fields of that request's line in a text log."""
    line = server.wait_for_log(rf"info request (id={re.escape(request_id)} .*)")[1]
    return dict(field.split("=") for field in line.split())


def test_a_grpc_answer_is_logged_under_the_id_that_its_client_gets(servers):
    server = servers["tree"]
    call = server.client.stream(request(f"{SECRET} = ", max_tokens=8, ignore_eos=True))
    usage = join(call).usage
    line = line_for(server, dict(call.initial_metadata())["x-request-id"])
    times = [float(line.pop(name)) for name in ("queue_ms", "first_token_ms", "total_ms")]
    assert times == sorted(times)
    assert line.pop("id") and "127.0.0.1" in line.pop("peer")
    assert line == {
        "protocol": "grpc",
        "route": "Stream",
        "status": "OK",
        "finish": "length",
        "prompt_tokens": str(usage.prompt_tokens),
        "cached_tokens": "0",
        "completion_tokens": "8",
        "passes": str(usage.target_forwards),
    }
    assert SECRET not in server.log


def test_an_http_request_has_one_line_however_many_choices(servers):
    server = servers["tree"]
    body = {"prompt": SECRET, "max_tokens": 2, "n": 3, "ignore_eos": True}
    response = ask(server.http_address, "/v1/completions", body, x_request_id="mine-1")
    assert response.headers["x-request-id"] == "mine-1"
    assert response.json()["id"] == "cmpl-mine-1"
    line = line_for(server, "mine-1")
    assert (line["route"], line["completion_tokens"]) == ("/v1/completions", "6")
    assert server.log.count("id=mine-1 ") == 1


@pytest.mark.parametrize("given", ['a" status=OK', "%n{}\x9b2J", "a" * 129])
def test_a_clients_text_cannot_forge_a_line(given, servers):
    server = servers["off"]
    response = ask(server.http_address, '/a"=b', x_request_id=given)
    assert re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])
    line = line_for(server, response.headers["x-request-id"])
    assert (line["route"], line["status"]) == ("?", "INVALID_ARGUMENT")


def test_a_refusal_is_logged_without_what_it_quotes(servers):
    server = servers["off"]
    response = ask(server.http_address, "/v1/completions", {"prompt": "x", "top_p": SECRET})
    assert SECRET in response.json()["error"]["message"]
    assert line_for(server, response.headers["x-request-id"])["status"] == "INVALID_ARGUMENT"
    from_page = Client(server.address, headers=[("origin", "null"), ("x-request-id", "page")])
    with pytest.raises(grpc.RpcError, match="web pages"):
        from_page.info()
    assert line_for(server, "page")["status"] == "PERMISSION_DENIED"
    assert SECRET not in server.log


def test_4_4_requests_that_share_an_id_are_served_apart(servers, prompts, baselines, backend):
    server = servers["tree"]
    client = Client(server.address, headers=[("x-request-id", "twin")])
    first = client.stream(request(prompts[0], max_tokens=96, ignore_eos=True))
    begun = next(first)
    cancelled = client.stream(request(prompts[1], ignore_eos=True))
    next(cancelled)
    cancelled.cancel()
    body = {"prompt": prompts[2], "max_tokens": 2, "request_id": "twin"}
    assert ask(server.http_address, "/v1/completions", body, x_request_id="twin").status == 200
    backend.assert_equal(join([begun, *first]), baselines[0], 96)

    when_clean(server.http_address)
    again = client.generate(request(prompts[1], max_tokens=8, ignore_eos=True))
    backend.assert_equal(again, baselines[1], 8)
    eventually(lambda: server.log.count("id=twin ") == 4)


def test_every_line_of_a_json_log_is_an_object(serve_processes):
    name = 'the "model"\n{}'
    with serve_processes(2, log_format="json", served_model_name=name) as server:
        server.client.generate(request("import os", max_tokens=2, ignore_eos=True))
        assert ask(server.http_address, "/health").status == 200
        server.process.terminate()
        assert server.wait_for_exit() == 0
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    assert any(name in line["message"] for line in lines)
    assert any(line.get("rank") == 1 and "memory plan" in line["message"] for line in lines)
    [answered] = [line for line in lines if line["message"] == "request"]
    assert (answered["status"], answered["completion_tokens"]) == ("OK", 2)
    assert answered["total_ms"] >= answered["first_token_ms"] > 0


def test_request_lines_can_be_turned_off_in_a_config_file(serve, tmp_path):
    (tmp_path / "config").write_text("disable-log-requests = true\n")
    with serve(config=tmp_path / "config") as server:
        server.client.info()
        assert when_clean(server.http_address)("kdtree_requests_total", status="OK") == 1
    assert "request id=" not in server.log

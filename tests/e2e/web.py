"""The HTTP port, with the standard library alone."""

import http.client
import json
import ssl
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

_PATIENCE_SECONDS = 120


@dataclass
class Response:
    status: int
    headers: Any
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def connect(address: str, tls: ssl.SSLContext | None = None) -> http.client.HTTPConnection:
    if tls:
        return http.client.HTTPSConnection(address, timeout=_PATIENCE_SECONDS, context=tls)
    return http.client.HTTPConnection(address, timeout=_PATIENCE_SECONDS)


def send(
    connection: http.client.HTTPConnection, path: str, body: Any = None, **headers: str
) -> None:
    """GETs `path`, or POSTs `body`: a dict as JSON, and anything else as it is."""
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(
        "GET" if body is None else "POST",
        path,
        json.dumps(body).encode() if isinstance(body, dict) else body,
        {"Content-Type": "application/json", **fields},
    )


def ask(
    address: str, path: str, body: Any = None, tls: ssl.SSLContext | None = None, **headers: str
) -> Response:
    with closing(connect(address, tls)) as connection:
        send(connection, path, body, **headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


class Metrics:
    """One scrape."""

    def __init__(self, address: str, tls: ssl.SSLContext | None = None) -> None:
        self.text = ask(address, "/metrics", tls=tls).body.decode()
        lines = (line for line in self.text.splitlines() if not line.startswith("#"))
        self._series = [line.rpartition(" ")[::2] for line in lines]

    def __call__(self, name: str, **labels: object) -> float:
        """The sum of the series that have these labels."""
        values = [
            float(value)
            for series, value in self._series
            if series.partition("{")[0] == name
            and all(f'{label}="{wanted}"' in series for label, wanted in labels.items())
        ]
        assert values, f"there is no {name} with {labels}"
        return sum(values)


def eventually(condition: Callable[[], Any]) -> Any:
    """The first true result of `condition`."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def when_clean(address: str, tls: ssl.SSLContext | None = None) -> Metrics:
    """Waits until no request is open, and no slot or page is held."""
    held = (
        "kdtree_open_requests",
        "vllm:num_requests_waiting",
        "vllm:num_requests_running",
        "vllm:kv_cache_usage_perc",
    )
    eventually(lambda: not any(map(Metrics(address, tls), held)))
    return Metrics(address, tls)

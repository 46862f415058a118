"""A real kdtree-server, on free loopback ports."""

import re
import subprocess
import sys
import threading
from functools import cached_property
from pathlib import Path
from typing import Self

from api import Client
from paths import BIN

_PATIENCE_SECONDS = 120

# Flags with which many ranks fit one device.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "kv_cache_tokens": 4096}


class Server:
    """Starts at once and loads in the background. Each other keyword is a flag."""

    def __init__(
        self, program: Path = BIN / "kdtree-server", *operands: str, **flags: object
    ) -> None:
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in {"grpc_port": 0, "http_port": 0, **flags}.items()
        ]
        self.process = subprocess.Popen(
            [program, *operands, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self.log = ""
        self._log_ended = False
        self._log_changed = threading.Condition()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.process.kill()
        self.wait_for_exit()
        if kind or "pytest" in sys.modules:  # pytest shows it if the test failed.
            print(self.log)

    @cached_property
    def address(self) -> str:
        """HOST:PORT, once the server is ready."""
        return self.wait_for_log(r"ready on (\S+): ")[1]

    @cached_property
    def http_address(self) -> str:
        """HOST:PORT of the OpenAI API, once the server is ready."""
        return self.wait_for_log(r"(?s)https?://(\S+); .*ready on ")[1]

    @cached_property
    def client(self) -> Client:
        return Client(self.address)

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        with self._log_changed:
            self._log_changed.wait_for(
                lambda: self._log_ended or re.search(pattern, self.log), _PATIENCE_SECONDS
            )
        found = re.search(pattern, self.log)
        assert found, f"the server never logged {pattern!r}:\n{self.log}"
        return found

    def wait_for_exit(self) -> int:
        status = self.process.wait(_PATIENCE_SECONDS)
        self._reader.join()
        return status

    def _read_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                with self._log_changed:
                    self.log += line
                    self._log_changed.notify_all()
        with self._log_changed:
            self._log_ended = True
            self._log_changed.notify_all()

"""What /proc says of the processes that a test started."""

import contextlib
import ipaddress
import os
import re
import time
from pathlib import Path

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_PATIENCE_SECONDS = 60
_LISTEN = "0A"


def is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in "ZX"


def all_end(pids: list[int]) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def memory(pid: int, kind: str) -> int:
    """In bytes. `kind` is a line of the process's status, such as RssAnon."""
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def cpu_seconds(pid: int) -> float:
    """Of all its threads, those that have ended too."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def listening_addresses(pid: int) -> list[Address]:
    """The address of each TCP socket on which the process listens."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    addresses = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTEN and f"socket:[{row[9]}]" in sockets:
                addresses.append(_parse_address(row[1].partition(":")[0]))
    return addresses


def _parse_address(digits: str) -> Address:
    """The kernel prints each 32-bit word as a little-endian number."""
    words = (bytes.fromhex(digits[i : i + 8])[::-1] for i in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(words))
    return getattr(address, "ipv4_mapped", None) or address

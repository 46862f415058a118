"""Sets both sides' times beside the memory floor, as a table and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tests.bench.peer.shapes import floor_us


class Case(NamedTuple):
    op: str
    rows: int
    context: int  # Tokens that each row has cached.


@dataclass(frozen=True)
class OurTime:
    us: float
    experts: float | None = None  # Distinct ones in a layer.
    floor_us: float | None = None


@dataclass(frozen=True)
class PeerTime:
    us: float
    experts: float | None = None
    error: float | None = None  # Against PyTorch, as a share of the output's length.
    kernels: list[str] = field(default_factory=list)
    tried: dict[str, float] = field(default_factory=dict)  # Microseconds with each rival.
    recorded: bool = False


# Microseconds by rows and context, from an earlier run on an H200: the fastest of SGLang's kernels
# of August 2026, FlashAttention 3, FlashInfer 0.6.18 and Humming of July 2026. They stand in only
# for what cannot be run.
RECORDED: dict[str, dict[tuple[int, int], float]] = {
    "step": {(1, 1024): 5740, (8, 1024): 9380, (32, 1024): 18100, (128, 1024): 31100},
    "attention alone": {
        (1, 1024): 11.8,
        (8, 1024): 13.9,
        (32, 1024): 18.8,
        (128, 1024): 45.6,
        (1, 8192): 18.4,
        (32, 8192): 82.1,
        (1, 131072): 56.6,
    },
    "experts alone": {
        (1, 1024): 25,
        (8, 1024): 84,
        (32, 1024): 217,
        (128, 1024): 402,
        (8192, 0): 2621,
    },
}


def line(case: Case, ours: OurTime | None, peer: PeerTime | None) -> dict[str, Any]:
    if not peer and (us := RECORDED.get(case.op, {}).get((case.rows, case.context))):
        peer = PeerTime(us, recorded=True)
    experts = (ours and ours.experts) or (peer and peer.experts) or 0
    if ours and ours.floor_us:
        floor = ours.floor_us
    else:
        floor = floor_us(case.op, case.rows * case.context, experts)
    return case._asdict() | {
        "kdtree": ours and {"us": ours.us, "experts": ours.experts},
        "peer": peer and asdict(peer),
        "floor_us": floor or None,
    }


def table(lines: list[dict[str, Any]]) -> str:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    form = "{:<16}{:>5}{:>8}{:>11}{:>10}{:1}{:>9}{:>10}{:>10}{:>7}  {}"
    text = [
        form.format(
            *("Op", "Rows", "Context", "kdtree, us", "Peer, us", ""),
            *("Speed-up", "Floor, us", "Experts", "Error", "Peer's kernels"),
        )
    ]
    for entry in lines:
        ours, peer = entry["kdtree"] or {}, entry["peer"] or {}
        counts = [f"{side['experts']:.0f}" for side in (ours, peer) if side.get("experts")]
        text.append(
            form.format(
                *(entry["op"], entry["rows"], entry["context"]),
                cell(ours.get("us"), ".1f"),
                cell(peer.get("us"), ".1f"),
                "*" if peer.get("recorded") else "",
                f"{peer['us'] / ours['us']:.2f}x" if ours and peer else "",
                cell(entry["floor_us"], ".1f"),
                ", ".join(counts),
                cell(peer.get("error"), ".1%"),
                " ".join(peer.get("kernels", [])),
            ).rstrip()
        )
    if any(entry["peer"] and entry["peer"]["recorded"] for entry in lines):
        text.append("* Not measured in this run: the figure is from an earlier one, on an H200.")
    return "\n".join(text)

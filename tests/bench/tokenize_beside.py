"""Times the server's tokenizer beside the tiktoken package, and checks that their ids agree.

pip install regex tiktoken
PYTHONPATH=examples/tiny-kimi python tests/bench/tokenize_beside.py CHECKPOINT_DIR
"""

import argparse
import random
import re
import subprocess
import time
import timeit
from functools import partial
from pathlib import Path

import tiktoken
from training import vocabulary

ROOT = Path(__file__).resolve().parents[2]


def read_all(pattern: str) -> str:
    return "".join(path.read_text() for path in sorted(ROOT.glob(pattern)))


def texts() -> dict[str, str]:
    han = [chr(code) for code in range(0x4E00, 0x5A00)] + ["，", "。"] * 150
    repeated = {
        f"{character!r} x {count:,}": character * count
        for character in "a =中"
        for count in (250_000, 1_000_000)
    }
    return {
        "C++": read_all("engine/**/*.cc"),
        "English": read_all("docs/*.md"),
        "Han": "".join(random.Random(1).choices(han, k=100_000)),
        **repeated,
    }


def cut(text: str) -> list[str]:
    """The parts that Kimi's tokenizer encodes apart, if `text` is one run or has no long one."""
    return re.findall(r"(?s).{1,25000}" if len(set(text)) == 1 else r"(?s).{1,400000}", text)


def encode(encoding: tiktoken.Encoding, parts: list[str]) -> list[list[int]]:
    return [encoding.encode_ordinary(part) for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--program", default=ROOT / "build/bin/kdtree-tokenize-bench")
    arguments = parser.parse_args()
    encoding = vocabulary.load(arguments.checkpoint)

    print(f"{'text':18}{'MB':>6}{'kdtree ms':>12}{'tiktoken ms':>14}")
    for name, text in texts().items():
        command = [arguments.program, arguments.checkpoint]
        seconds, *ids = subprocess.check_output(command, input=text.encode()).split()
        theirs = partial(encode, encoding, cut(text))
        if [int(each) for each in ids] != [each for part in theirs() for each in part]:
            raise SystemExit(f"{name}: the ids differ")
        least = min(timeit.repeat(theirs, timer=time.process_time, repeat=5, number=1))
        megabytes = len(text.encode()) / 1e6
        print(f"{name:18}{megabytes:6.2f}{1e3 * float(seconds):12.1f}{1e3 * least:14.1f}")


if __name__ == "__main__":
    main()

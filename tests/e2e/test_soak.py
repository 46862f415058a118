"""The soak, at a size that takes seconds."""

import subprocess
import sys
from pathlib import Path


def test_4_1_to_4_3_a_mix_of_requests_leaves_nothing_behind(backend):
    flags = ["--requests=2000", f"--device={backend.name}"]
    if backend.name == "cuda":
        flags.append("--example")
    subprocess.run([sys.executable, Path(__file__).with_name("soak.py"), *flags], check=True)

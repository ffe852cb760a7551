import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.data.files import ntu_pose, ntu_text

CSRC = Path(__file__).parents[2] / "csrc"
COMPILE = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def test_mutated_files_are_parsed_or_refused_without_memory_errors(tmp_path):
    """FASTFUSION_FUZZ_ROUNDS makes the run longer."""
    program, rounds = tmp_path / "fuzz", int(os.environ.get("FASTFUSION_FUZZ_ROUNDS", 6000))
    if subprocess.run([*COMPILE, "-xc++", "-", "-o", program], input=b"int main() {}").returncode:
        pytest.skip("the compiler has no AddressSanitizer")
    sources = [Path(__file__).with_name("fuzz_ntu.cpp"), CSRC / "ntu_parse.cpp", CSRC / "ntu_actors.cpp"]
    subprocess.run([*COMPILE, "-O1", f"-I{CSRC}", *sources, "-o", program], check=True)
    random = np.random.default_rng(0)
    for name, body_counts in {"a": [1], "b": [0, 2, 1, 0], "c": [3] * 14 + [1]}.items():
        frames = [{body: ntu_pose(random, wide=body == 2).round(2) for body in range(count)} for count in body_counts]
        (tmp_path / name).write_text(ntu_text(frames))

    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # the leak check needs ptrace, which containers deny
    result = subprocess.run(
        [program, "0", str(rounds), *"abc"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > rounds / 10, "both outcomes must be exercised"

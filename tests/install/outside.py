"""Runs programs as someone outside the checkout would."""

import os
import re
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ["QUANTJIT_BIN"]).parents[1]
SOURCE = Path(__file__).parents[2]


def run(*command: str | Path, status: int = 0, timeout: int = 300, **variables: str) -> str:
    """Gives what the command printed: on stdout, or on stderr if it is to fail."""
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=timeout, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def check_example(program: Path, **variables: str) -> None:
    pattern = r"\S+: y\[0\] = (\S+), and (?:the first weight|without experts it) is (\S+)\n"
    found = re.fullmatch(pattern, run(program, status=0, timeout=60, **variables))
    assert found
    assert float(found[2]) != 0
    assert float(found[1]) == pytest.approx(float(found[2]), rel=0.01)


def check_cmake_project(prefix: Path, scratch: Path, *examples: str) -> None:
    run("cmake", "-G", "Ninja", "-S", SOURCE / "examples", "-B", scratch, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", scratch, "--target", *examples)
    for name in examples:
        assert str(prefix) in run("ldd", scratch / name)
        check_example(scratch / name)

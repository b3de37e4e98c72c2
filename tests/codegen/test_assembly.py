"""The real NVRTC assembles each format's kernels for Hopper, and keeps the packed ones in registers.

Emulation replaces every line of PTX, so without a GPU this is the only test that reads them.
"""

import json
import os
import re
import subprocess

import pytest

QUANTJIT = os.environ["QUANTJIT_BIN"]
FULL = bool(os.environ.get("QUANTJIT_TEST_FULL"))
TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 512, 2048]


def quantjit(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    environment = os.environ | {"QUANTJIT_LOG": "debug"}
    result = subprocess.run([QUANTJIT, *arguments], capture_output=True, env=environment, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return result


FORMATS = [entry["name"] for entry in json.loads(quantjit("info", "--json").stdout)["formats"]]
CASES = [
    (name, tokens) for i, name in enumerate(FORMATS) for j, tokens in enumerate(TOKENS) if FULL or (i + j) % 3 == 0
]


@pytest.mark.parametrize(("name", "tokens"), CASES)
def test_matmul_neither_spills_nor_serializes(name: str, tokens: int) -> None:
    problem = ["--format", name, "--shape", "4096x12288", "--tokens", str(tokens)]
    result = quantjit("emit", *problem, "--target", "sm_90a", "--as", "cubin")
    report = result.stderr.decode()
    assert result.stdout.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"]
    assert "Performance Loss" not in report


def test_every_other_kernel_assembles() -> None:
    problem = ["--format", "IQ3_S", "--shape", "256x16", "--layout", "packed,unpacked"]
    operations = ["--operation", "matmul,pack,unpack,dequantize"]
    report = quantjit("prewarm", *problem, *operations, "--target", "sm_90a").stderr.decode()
    kinds = set(re.findall(r"Compiling entry function '([a-z]+)_", report))
    assert kinds == {"decode", "wgmma", "stage", "reduce", "pack", "unpack", "dequantize"}

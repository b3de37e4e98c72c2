"""The tests catch indexing bugs that are planted in a copy of the real kernel source."""

import os
import subprocess
from pathlib import Path

import pytest

TEMPLATES = Path(__file__).parents[2] / "templates"
BUILD = Path(os.environ["QUANTJIT_BIN"]).parents[1]
SANITIZED = {"LD_PRELOAD": os.environ["QUANTJIT_TEST_SANITIZER"], "ASAN_OPTIONS": "detect_leaks=0"}
FAMILIES = [("decode", "8.6"), ("wgmma", "9.0"), ("mma", "7.5"), ("dp4a", "6.1"), ("fma", "6.0")]

# With an odd number of rows, this reads one bias too many. It changes no result, and touches no guard page.
BIAS_OVERRUN = ("elements.cuh", "column + 1 < columns ? bias[column + 1]", "column < columns ? bias[column + 1]")
# This stays inside the matrix.
WRONG_TILE = ("tiles.cuh", "* matrix.k_tiles + index.k_tile}", "* matrix.k_tiles + index.k_tile / 2 * 2}")
# These read ids, or the tiles that routing makes of them, while the kernel that writes them still runs.
EARLY_READS = [
    ("decode tokens=1", "9.0", ("decode_jobs.cuh", "await_previous_kernel();\n      job.expert", "job.expert")),
    ("decode", "9.0", ("decode_jobs.cuh", "await_previous_kernel();\n    for (int slot", "for (int slot")),
    ("wgmma", "9.0", ("route.cuh", "await_previous_kernel();", "")),
    ("wgmma", "9.0", ("wgmma.cuh", "if constexpr (Plan::kExperts) await_previous_kernel();", "")),
    ("mma with=int8", "12.0", ("tiled.cuh", "constant_weights || Plan::kExperts", "constant_weights")),
]


def run_with(
    bug: tuple[str, str, str], folder: Path, capability: str, command: list[str], variables: dict[str, str]
) -> subprocess.CompletedProcess[str]:
    name, right, wrong = bug
    text = (TEMPLATES / name).read_text()
    assert text.count(right) == 1, f"{name} has changed, so plant the bug anew"
    (folder / "templates").mkdir()
    (folder / "templates" / name).write_text(text.replace(right, wrong))
    emulation = {
        "LD_LIBRARY_PATH": str(BUILD / "emulation"),
        "QUANTJIT_NVRTC": str(BUILD / "emulation/nvrtc"),
        "QUANTJIT_CACHE_DIR": str(folder / "cache"),
        "QUANTJIT_TEST_DEVICE": "cuda:0",
        "QUANTJIT_TEST_EMULATED": "1",
        "QJ_EMULATED_GPUS": f"{capability}:4",
        "QJ_EMULATED_TEMPLATES": str(folder / "templates"),
        "TMPDIR": str(folder),
    }
    environment = os.environ | emulation | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder, check=False)


def overrun_bias(folder: Path, family: str, capability: str, more: dict[str, str]) -> subprocess.CompletedProcess[str]:
    command = [str(BUILD / "bin/test_operations"), "Buffers that end at a page edge"]
    return run_with(BIAS_OVERRUN, folder, capability, command, more | {"QUANTJIT_TEST_ONLY": f"packed {family}"})


@pytest.mark.parametrize(("family", "capability"), FAMILIES)
def test_the_sanitizer_catches_a_read_past_the_last_row(tmp_path: Path, family: str, capability: str) -> None:
    result = overrun_bias(tmp_path, family, capability, SANITIZED)
    assert result.returncode != 0
    assert "READ of size 4" in result.stderr
    assert "elements.cuh:" in result.stderr
    assert f"emulation: kernel {family}_" in result.stderr


def test_only_the_sanitizer_sees_that_read(tmp_path: Path) -> None:
    result = overrun_bias(tmp_path, *FAMILIES[0], {})
    assert result.returncode == 0
    assert "All tests passed" in result.stdout


@pytest.mark.parametrize(("family", "capability"), FAMILIES)
def test_a_wrong_tile_gives_a_wrong_result(tmp_path: Path, family: str, capability: str) -> None:
    command = [str(BUILD / "bin/test_operations"), "A first matmul on every path"]
    result = run_with(WRONG_TILE, tmp_path, capability, command, {"QUANTJIT_TEST_ONLY": f"packed {family}"})
    assert result.returncode == 1
    assert "outputs are wrong" in result.stdout


@pytest.mark.parametrize(("path", "capability", "bug"), EARLY_READS, ids=[bug[0] for _, _, bug in EARLY_READS])
def test_routing_read_too_early_is_caught(
    tmp_path: Path, path: str, capability: str, bug: tuple[str, str, str]
) -> None:
    command = [str(BUILD / "bin/test_operations"), "*that the previous kernel writes"]
    result = run_with(bug, tmp_path, capability, command, {"QUANTJIT_TEST_ONLY": f"packed gated two experts {path}"})
    assert result.returncode != 0
    assert "outputs are wrong" in result.stdout or "emulation: kernel" in result.stderr

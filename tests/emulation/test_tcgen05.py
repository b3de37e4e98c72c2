"""`quantjit check` enables the tcgen05 family, and survives what is planted in its kernel."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

QUANTJIT = os.environ["QUANTJIT_BIN"]
EMULATION = Path(QUANTJIT).parents[1] / "emulation"
TEMPLATES = Path(__file__).parents[2] / "templates"

# Once it has tried the family, this has one small case left.
CHECK = ["check", "--format", "MXFP8", "--shape", "32x16", "--tokens", "1", "--plan", "decode tokens=2"]
# The family would serve this. With nothing to compile it with, it ends as soon as the kernels are chosen.
LAYER = ["--format", "MXFP8", "--shape", "4096x4096", "--types", "mxfp8:bf16"]
AWAITS = "tcgen05, awaits `quantjit check --device cuda:0`"
FAILED = "tcgen05 family failed `quantjit check`"

FAULT = "it faulted, and its process ended with signal"
BUGS = {
    "wrong scales": ("tcgen05_descriptors.cuh", "return scale << 4 |", "return", ["it gave a wrong result"]),
    "shared chunk read last": ("tcgen05.cuh", "own = parity == 0 ?", "own = parity == 1 ?", ["it gave a wrong result"]),
    "stage not awaited": (
        "tcgen05.cuh",
        "barrier_wait(shared_.full[cursor.stage], cursor.lap);",
        "if (k > 0) barrier_wait(shared_.full[cursor.stage], cursor.lap);",
        [FAULT, "while a copy to it is in flight"],
    ),
    "up's bias dropped": ("tcgen05.cuh", "up, gating.up_bias,", "up, nullptr,", ["(with biases and multipliers)"]),
    "beta ignored": ("elements.cuh", "if (y_.accumulate) {", "if (false) {", ["launched twice: it gave a wrong"]),
    "endless loop": ("tcgen05.cuh", "allow_next_kernel();", 'for (;;) asm volatile("");', ["it hung for 3 s"]),
}


def quantjit(cache: Path, *arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
    emulation = {
        "LD_LIBRARY_PATH": str(EMULATION),
        "QUANTJIT_NVRTC": str(EMULATION / "nvrtc"),
        "QUANTJIT_CACHE_DIR": str(cache),
        "QJ_EMULATED_GPUS": "10.0:4:B200",
    }
    command = [QUANTJIT, *map(str, arguments)]
    environment = os.environ | emulation | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


def log_of_preparing(cache: Path, **variables: str) -> str:
    settings = variables | {"QUANTJIT_NO_COMPILE": "1", "QUANTJIT_LOG": "debug"}
    log = quantjit(cache, "bench", *LAYER, "--tokens", "512", "--activation", "swiglu,geglu", **settings).stderr
    assert "QUANTJIT_NO_COMPILE forbids" in log
    return log


def is_used(cache: Path, **variables: str) -> bool:
    log = log_of_preparing(cache, **variables)
    used = "tcgen05_bf16_gated for sm_" in log
    assert log.count(AWAITS) + log.count(FAILED) == (0 if used else 1)
    return used


@pytest.fixture(scope="module")
def passed(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The cache of a machine where the family has passed."""
    cache = tmp_path_factory.mktemp("passed")
    assert AWAITS in log_of_preparing(cache)
    result = quantjit(cache, *CHECK)
    assert result.returncode == 0, result.stderr
    assert "tcgen05 passed 32 cases, and is now used on" in result.stderr
    return cache


def test_a_pass_holds_for_one_kind_of_card_and_driver(passed: Path, tmp_path: Path) -> None:
    cache, archive = tmp_path / "cache", tmp_path / "kernels.qjk"
    assert quantjit(passed, "cache", "export", archive).returncode == 0
    assert not is_used(cache)
    assert quantjit(cache, "cache", "import", archive).returncode == 0
    assert is_used(cache)
    assert not is_used(cache, QJ_EMULATED_GPUS="10.0:4:GB200", QUANTJIT_CARD="B200")
    assert not is_used(cache, QJ_EMULATED_GPUS="10.3:4:B200")
    assert not is_used(cache, QJ_EMULATED_DRIVER="13.1")
    assert not is_used(cache, QUANTJIT_NVRTC=str(EMULATION / "nvrtc/libnvrtc.so.12"))


def test_the_shapes_that_were_asked_for_are_tried_in_the_child(passed: Path) -> None:
    layer = ["--format", "MXFP8", "--shape", "128x256", "--types", "mxfp8:f32", "--tokens", "5", "--plan", "tcgen05"]
    result = quantjit(passed, "check", *layer, "--csv")
    assert result.returncode == 0, result.stderr
    assert "tcgen05 passed 33 cases" in result.stderr
    assert "tcgen05 tokens=128" in result.stdout


def test_prewarming_serves_before_and_after_a_pass(tmp_path: Path) -> None:
    result = quantjit(tmp_path, "prewarm", *LAYER, "--target", "sm_100", "--check", "--json", QUANTJIT_LOG="debug")
    assert json.loads(result.stdout)["compiled"] == 0
    assert "tcgen05_bf16 for sm_100a is not cached" in result.stderr
    assert "mma_MXFP8" in result.stderr


def plant(passed: Path, folder: Path, bug: tuple[str, str, str], kernels: str) -> Path:
    """Returns a copy of the cache without the kernels whose names start so, which then get the bug."""
    name, right, wrong = bug
    text = (TEMPLATES / name).read_text()
    assert text.count(right) == 1, f"{name} has changed, so plant the bug anew"
    (folder / "templates").mkdir()
    (folder / "templates" / name).write_text(text.replace(right, wrong))
    cache = folder / "cache"
    shutil.copytree(passed, cache)
    for entry in json.loads(quantjit(cache, "cache", "list", "--json").stdout)["entries"]:
        if entry["name"].startswith(kernels):
            Path(entry["path"]).unlink()
    return cache


def test_a_failure_on_a_models_own_tensor_takes_the_pass_back(passed: Path, tmp_path: Path) -> None:
    # Made-up weights give no sum this large.
    line = "const int column = place.panel * kResults + own;"
    cache = plant(
        passed, tmp_path, ("tcgen05.cuh", line, line + "if (results[0].x > 1e9f) results[0].x = 0;"), "tcgen05_f32"
    )
    codes = np.random.default_rng(1).standard_normal((256, 128)).astype(ml_dtypes.float8_e4m3fn)
    save_file({"w.weight": codes, "w.weight_scale": np.full((256, 4), 127 + 40, np.uint8)}, tmp_path / "w.safetensors")
    options = ["--types", "mxfp8:f32", "--tokens", "5", "--plan", "tcgen05"]
    templates = str(tmp_path / "templates")
    result = quantjit(cache, "check", tmp_path / "w.safetensors", *options, QJ_EMULATED_TEMPLATES=templates)
    assert result.returncode == 1
    assert "tcgen05 passed 33 cases" in result.stderr
    assert "FAILED w.weight" in result.stderr
    assert "tcgen05 will not be used" in result.stderr
    assert FAILED in log_of_preparing(cache)


@pytest.mark.parametrize("bug", BUGS)
def test_a_failure_is_survived_and_outlasts_an_earlier_pass(passed: Path, tmp_path: Path, bug: str) -> None:
    name, right, wrong, messages = BUGS[bug]
    cache, archive = plant(passed, tmp_path, (name, right, wrong), "tcgen05_f32"), tmp_path / "kernels.qjk"
    limit = ["--time-limit", "3"] if bug == "endless loop" else []
    result = quantjit(cache, *CHECK, *limit, QJ_EMULATED_TEMPLATES=str(tmp_path / "templates"))
    assert result.returncode == 1
    assert "FAILED tcgen05 on swiglu-clamped MXFP8 " in result.stderr
    for message in messages:
        assert message in result.stderr
    assert " ok " in result.stdout
    assert "1 of 2 checks failed" in result.stderr

    assert quantjit(passed, "cache", "export", archive).returncode == 0
    assert quantjit(cache, "cache", "import", archive).returncode == 0
    assert FAILED in log_of_preparing(cache, QUANTJIT_CACHE_SEARCH=str(passed))

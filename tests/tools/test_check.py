"""`quantjit check` and `quantjit bench`."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from command import (
    FLOAT_LIMIT,
    INT8_LIMIT,
    K,
    N,
    noise,
    quantjit,
    refusal,
    rows_of,
    weights,
    write_model,
)
from gguf import GGMLQuantizationType as Type


def test_check_runs_every_family_from_ptx_that_was_made_elsewhere(emulation: Path, tmp_path: Path) -> None:
    check = ["check", "--format", "q8_0", "--tokens", 5, "--layout", "packed", "--operation", "matmul"]
    quantjit(*check, "--prewarm", "compute_61", cache_dir=tmp_path / "there")
    quantjit("cache", "export", tmp_path / "archive", cache_dir=tmp_path / "there")

    here = {"cache_dir": tmp_path / "here", "target": "compute_61", "nvrtc": emulation / "libnvrtc.so.13"}
    assert "nvidia-cuda-nvrtc-cu12" in refusal(*check, status=1, **here)
    quantjit("cache", "import", tmp_path / "archive", status=0, **here)
    rows = list(csv.DictReader(io.StringIO(quantjit(*check, "--csv", status=0, **here).stdout)))
    rows = [row for row in rows if row["operation"].startswith("matmul")]  # a gated one's limit depends on its data
    paths = {(row["plan"].split()[0], "with=int8" in row["plan"].split(), float(row["limit"])) for row in rows}
    assert paths == {
        ("decode", True, INT8_LIMIT),
        ("decode", False, FLOAT_LIMIT),
        ("dp4a", True, INT8_LIMIT),
        ("fma", False, FLOAT_LIMIT),
    }


@pytest.mark.usefixtures("emulation")
def test_check_takes_a_long_prompts_plans_as_the_settings_allow(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "8.6:4:GeForce RTX 3090")
    check = ["check", "--format", "q8_0", "--tokens", 267, "--layout", "packed", "--operation", "matmul", "--csv"]
    text = quantjit(*check, int8=0, accumulate="f32", max_token_tile=32, prefill_mode="cublas").stdout
    plans = [row["plan"].split() for row in csv.DictReader(io.StringIO(text))]
    assert {plan[0] for plan in plans} == {"cublas", "decode", "mma"}
    assert all("with=f16" in plan for plan in plans)
    assert {plan[1] for plan in plans if plan[0] == "mma"} == {"tokens=32"}


def test_bench_figures_agree_with_its_times() -> None:
    rows = rows_of("bench", "--format", "q8_0", "--shape", "1024x1024", "--tokens", "1,256", "--between")
    assert list(rows[0])[:6] == ["format", "shape", "tokens", "us", "gb_per_s", "tflop_per_s"]
    assert [(row["format"], row["shape"], row["tokens"]) for row in rows] == [
        ("Q8_0", "1024x1024", tokens) for tokens in ("1", "256")
    ]
    for row in rows:
        us = float(row["us"])
        assert float(row["gb_per_s"]) == pytest.approx(1024 * 32 * 34 / us / 1e3, rel=0.01, abs=0.06)
        assert float(row["tflop_per_s"]) == pytest.approx(2 * 1024**2 * int(row["tokens"]) / us / 1e6, 0.01, 6e-4)


def test_check_covers_each_operation_and_layout() -> None:
    rows = rows_of("check", "--format", "q5_0", "--types", "f16:bf16")
    assert {row["result"] for row in rows} == {"ok"}
    assert {(row["operation"], row["layout"]) for row in rows if row["shape"].endswith("x33")} == {("unpack", "")} | {
        (operation, layout) for operation in ("matmul", "dequantize") for layout in ("packed", "unpacked")
    }
    assert all(0 < float(row["nmse"]) < float(row["limit"]) for row in rows if row["operation"] == "matmul")


def test_check_allows_more_error_only_where_activations_become_int8() -> None:
    rows = rows_of("check", "--format", "bf16,f16,q8_0", "--shape", f"{K}x{N}", "--tokens", 1)
    limits = {row["format"]: float(row["limit"]) for row in rows}
    assert limits == {"BF16": FLOAT_LIMIT, "F16": FLOAT_LIMIT, "Q8_0": INT8_LIMIT}
    text = quantjit("check", "--format", "q8_0", "--shape", f"{K}x{N}", "--device", "cpu", "--csv", int8=0).stdout
    assert {float(row["limit"]) for row in csv.DictReader(io.StringIO(text))} == {FLOAT_LIMIT}


def test_check_fails_on_the_tensor_that_is_wrong(tmp_path: Path) -> None:
    broken = noise(N, K)
    broken[7, 3] = np.nan
    path = write_model(tmp_path / "m.gguf", {"good": weights(Type.F32), "broken": (broken, Type.F32)})
    results = {(row["tensor"], row["result"]) for row in rows_of("check", path, status=1)}
    assert results == {("good", "ok"), ("broken", "FAILED")}
    assert {row["tensor"] for row in rows_of("check", path, "--tensor", "g*")} == {"good"}

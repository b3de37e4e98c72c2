"""The command on MXFP8, against ml_dtypes' numbers and on files that the safetensors package writes."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from command import K, noise, quantjit, refusal, rows_of, run_args
from safetensors.numpy import save_file
from scaled import (
    CODE,
    LAYOUTS,
    MLP,
    SCALE,
    N,
    assert_close,
    decoded,
    feed_forward,
    laid_out,
    layer,
    quantized,
    swiglu,
    uneven,
    weights_of,
    write_checkpoint,
)


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return write_checkpoint(tmp_path)


def quantize_args(folder: Path) -> list[object]:
    files = ["--input", folder / "x.npy", "--output", folder / "y.npy", "--output-scales", folder / "s.npy"]
    return ["quantize", *files, "--device", "cpu"]


# ---- Activations


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize_is_exact(tmp_path: Path, layout: str) -> None:
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = np.concatenate([every_half[np.isfinite(every_half)], uneven(2112) * 1e-36, np.zeros(320)])
    x = x.astype(np.float32).reshape(2, -1, 160)
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    quantjit(*quantize_args(tmp_path), "--scales", layout)
    codes, scales = quantized(x)
    assert np.array_equal(np.load(tmp_path / "y.npy"), codes.view(np.uint8))
    assert np.array_equal(np.load(tmp_path / "s.npy"), laid_out(scales, layout))


def test_quantize_takes_no_tokens_and_refuses_part_of_a_block(tmp_path: Path) -> None:
    np.save(tmp_path / "x.npy", np.zeros((0, 160), np.float32))
    quantjit(*quantize_args(tmp_path))
    assert (np.load(tmp_path / "y.npy").shape, np.load(tmp_path / "s.npy").shape) == ((0, 160), (0, 5))
    np.save(tmp_path / "x.npy", noise(2, 48))
    assert "multiple of 32" in refusal(*quantize_args(tmp_path))


@pytest.mark.parametrize(("layout", "as_bytes"), [("linear", False), ("128x4", True)])
def test_run_reads_codes_and_scales_or_quantizes_floats_alike(model: Path, layout: str, as_bytes: bool) -> None:
    x = uneven(2, 67, K)
    codes, scales = quantized(x)
    args = [*run_args(model, "w.weight"), "--scales", layout, *["--unpacked"] * as_bytes]
    np.save(model.with_name("x.npy"), codes.view(np.uint8) if as_bytes else codes)
    np.save(model.with_name("s.npy"), laid_out(scales, layout, 255).view(np.uint8 if as_bytes else SCALE))
    quantjit(*args, "--input-scales", model.with_name("s.npy"))
    assert_close(model.with_name("y.npy"), decoded(codes, scales) @ weights_of(layer("w"), "w").T)

    from_codes = model.with_name("y.npy").read_bytes()
    np.save(model.with_name("x.npy"), x)
    quantjit(*args, "--input-type", "mxfp8")
    assert model.with_name("y.npy").read_bytes() == from_codes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gated_matmul_feeds_the_down_projection(model: Path, layout: str) -> None:
    tensors = feed_forward()
    save_file(tensors, model)
    x, y, scales_file = (model.with_name(name) for name in ("x.npy", "y.npy", "s.npy"))
    np.save(x, noise(131, K))
    gated = [*run_args(model, MLP + "gate_proj.weight"), "--up", MLP + "up_proj.weight", "--activation", "swiglu"]
    quantjit(*gated)
    gate, up, down = (weights_of(tensors, f"{MLP}{name}_proj") for name in ("gate", "up", "down"))
    assert_close(y, swiglu(np.load(x) @ gate.T, np.load(x) @ up.T))

    codes, scales = quantized(np.load(y))
    quantjit(*gated, "--output-scales", scales_file, "--scales", layout)
    assert np.array_equal(np.load(y), codes.view(np.uint8))
    assert np.array_equal(np.load(scales_file), laid_out(scales, layout))

    y.replace(x)
    quantjit(*run_args(model, MLP + "down_proj.weight"), "--input-scales", scales_file, "--scales", layout)
    assert_close(y, decoded(codes, scales) @ down.T)


@pytest.mark.parametrize("layouts", ["linear:128x4", "128x4:linear"])
def test_input_and_output_have_their_own_layouts_which_no_file_can_mistake(model: Path, layouts: str) -> None:
    reads, writes = layouts.split(":")
    codes, scales = quantized(uneven(128, K))  # whole tiles, so both layouts have as many bytes
    x, y, given, written = (model.with_name(f"{name}.npy") for name in "xyst")
    np.save(x, codes)
    np.save(given, laid_out(scales, reads))
    args = [*run_args(model, "w.weight"), "--input-scales", given]
    assert f"{writes} scales of shape" in refusal(*args, "--scales", writes)
    quantjit(*args, "--scales", layouts)
    assert_close(y, decoded(codes, scales) @ weights_of(layer("w"), "w").T)

    codes, scales = quantized(np.load(y))
    np.save(floats := model.with_name("f.npy"), uneven(128, K))
    for command in (args, [floats if arg == x else arg for arg in args[:-2]] + ["--input-type", "mxfp8"]):
        quantjit(*command, "--output-scales", written, "--scales", layouts)
        assert np.array_equal(np.load(y), codes.view(np.uint8))
        assert np.array_equal(np.load(written), laid_out(scales, writes))


def test_prewarm_compiles_the_quantizers_of_mxfp8_input(model: Path, tmp_path: Path) -> None:
    cache = tmp_path / "cache"
    quantizers = ["prewarm", model, "--target", "cpu", "--operation", "quantize", "--check", "--types"]
    quantjit(*quantizers, "mxfp8", status=1, cache_dir=cache)
    quantjit("prewarm", model, "--target", "cpu", "--types", "mxfp8:f32", cache_dir=cache)
    quantjit(*quantizers, "f32,f16,bf16", cache_dir=cache)
    quantjit(*quantize_args(tmp_path), cache_dir=cache, no_compile=1)
    quantjit(*run_args(model, "w.weight"), "--input-type", "mxfp8", cache_dir=cache, no_compile=1)
    assert_close(model.with_name("y.npy"), decoded(*quantized(noise(3, K))) @ weights_of(layer("w"), "w").T)


def test_run_rounds_to_the_other_types(model: Path) -> None:
    quantjit(*run_args(model, "w.weight"), "--input-type", "bf16", "--output-type", "f16")
    x = noise(3, K).astype(ml_dtypes.bfloat16).astype(np.float64)
    assert_close(model.with_name("y.npy"), x @ weights_of(layer("w"), "w").T)
    y = np.load(model.with_name("y.npy"))
    assert np.array_equal(y, y.astype(np.float16))


def test_bad_activations_are_named_and_nothing_is_written(model: Path) -> None:
    args = run_args(model, "w.weight")
    x, y, scales = (model.with_name(name) for name in ("x.npy", "y.npy", "s.npy"))
    np.save(scales, np.zeros((3, K // 32), np.uint8))
    assert "--output-scales" in refusal(*args, "--output-type", "mxfp8")
    assert "--output-scales" in refusal(*args, "--output-type", "f16", "--output-scales", scales)
    assert "both be written" in refusal(*args, "--output-scales", y)
    assert "would overwrite" in refusal(*args, "--output-scales", x)
    assert "its dtype is float32" in refusal(*args, "--input-scales", scales)

    np.save(x, np.zeros((3, K), CODE))
    assert "give its scales" in refusal(*args)
    assert "--input-type" in refusal(*args, "--input-scales", scales, "--input-type", "f16")
    assert "would overwrite" in refusal(*args, "--input-scales", scales, "--output-scales", scales)
    assert "128x4 scales of shape (1024,)" in refusal(*args, "--input-scales", scales, "--scales", "128x4")
    np.save(scales, np.zeros((K // 32, 3), np.uint8))
    assert "linear scales of shape (3, 8)" in refusal(*args, "--input-scales", scales)

    save_file(layer("w", 40), model)
    np.save(x, noise(3, K))
    assert "multiple of 32" in refusal(*args, "--output-scales", model.with_name("t.npy"))
    assert {path.name for path in model.parent.iterdir()} == {model.name, x.name, scales.name}


# ---- The other commands


def test_emit_takes_types_and_layouts() -> None:
    def source(*args: object) -> str:
        return quantjit("emit", "--shape", "4096x12288", "--tokens", 1, "--target", "sm_90a", *args).stdout

    gated = ["--format", "mxfp8", "--activation", "swiglu", "--output-type", "mxfp8"]
    assert source(*gated) == source(*gated, "--input-type", "mxfp8") != source(*gated, "--input-type", "f16")
    assert source("--format", "q4_k", "--output-type", "mxfp8") != source("--format", "q4_k")
    assert "quantize" in source("--format", "mxfp8", "--operation", "quantize", "--scales", "128x4")
    assert "multiple of 32" in refusal("emit", "--format", "q4_k", "--shape", "256x40", "--output-type", "mxfp8")


def test_a_bare_check_covers_mxfp8() -> None:
    rows = rows_of("check", "--format", "mxfp8", "--tokens", 5, "--plan", "host-stream")
    assert {row["result"] for row in rows} == {"ok"}
    assert {(row["operation"], row["layout"], row["types"]) for row in rows} >= {
        ("matmul", "packed", "f32"),
        ("matmul", "unpacked+128x4", "mxfp8:bf16"),
        ("swiglu-clamped", "unpacked", "mxfp8"),
        ("matmul+per-slot+combine", "packed+128x4", "mxfp8"),
        ("unpack", "128x4", ""),
        ("dequantize", "unpacked+128x4", "bf16"),
        ("quantize", "128x4", "bf16:mxfp8"),
        ("quantize", "", "f16:mxfp8"),
    }


def test_bench_times_matmuls_conversions_and_blocks() -> None:
    case = ["bench", "--format", "mxfp8", "--shape", f"{K}x{N}", "--tokens", 300, "--scales", "128x4"]
    rows = rows_of(*case, "--types", "bf16:mxfp8", "--operation", "matmul,quantize,pack", "--unpacked")
    rows += rows_of(*case, "--block", "--types", "bf16", "--hidden-type", "mxfp8")
    assert [(row["operation"], row["layout"], row["types"]) for row in rows] == [
        ("matmul", "unpacked+128x4", "bf16:mxfp8"),
        ("quantize", "128x4", "bf16:mxfp8"),
        ("pack", "128x4", ""),
        ("block", "packed+128x4", "bf16:mxfp8:bf16"),
        ("unfused-block", "packed+128x4", "bf16:mxfp8:bf16"),
    ]
    assert "multiple of 32" in refusal("bench", "--format", "q8_0", "--shape", "64x40", "--types", "mxfp8")

"""The command on MXFP8, against ml_dtypes' numbers and on files that the safetensors package writes."""

import json
import struct
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from command import FLOAT_LIMIT, Array, K, noise, quantjit, refusal, rows_of, run_args, write_model
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

N, EXPERTS, TOP_K = 96, 11, 3
CODE, SCALE = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
LAYOUTS = ["linear", "128x4"]
MLP = "model.layers.0.mlp."


def quantized(values: Array) -> tuple[Array, Array]:
    blocks = values.astype(np.float64).reshape(*values.shape[:-1], -1, 32)
    with np.errstate(divide="ignore"):
        scales = np.clip(np.ceil(np.log2(np.abs(blocks).max(-1) / 448)) + 127, 0, 254)
    codes = np.clip(blocks * np.exp2(127 - scales)[..., None], -448, 448).astype(np.float32).astype(CODE)
    return codes.reshape(values.shape), scales.astype(np.uint8)


def decoded(codes: Array, scales: Array) -> Array:
    return np.asarray(codes.view(CODE).astype(np.float64) * scales.view(SCALE).astype(np.float64).repeat(32, -1))


def laid_out(scales: Array, layout: str, padding: int = 0) -> Array:
    if layout == "linear":
        return scales
    rows = scales.reshape(-1, scales.shape[-1])
    padded = np.pad(rows, [(0, -len(rows) % 128), (0, -rows.shape[1] % 4)], constant_values=padding)
    return np.asarray(padded.reshape(len(padded) // 128, 4, 32, -1, 4).swapaxes(1, 3).reshape(-1))


def uneven(*shape: int, seed: int = 0) -> Array:
    """Neighbouring blocks differ in their scales."""
    random = np.random.default_rng([seed, *shape])
    sizes = np.exp2(random.integers(-7, -2, (*shape[:-1], shape[-1] // 32))).repeat(32, -1)
    return np.asarray(random.standard_normal(shape) * sizes, np.float32)


def layer(name: str, n: int = N, k: int = K, seed: int = 0) -> dict[str, Array]:
    codes, scales = quantized(uneven(n, k, seed=seed))
    return {f"{name}.weight": codes, f"{name}.weight_scale": scales}


def weights_of(tensors: dict[str, Array], name: str) -> Array:
    return decoded(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"])


def feed_forward(prefix: str = MLP, seed: int = 0) -> dict[str, Array]:
    gated = layer(prefix + "gate_proj", seed=seed) | layer(prefix + "up_proj", seed=seed + 100)
    return gated | layer(prefix + "down_proj", K, N, seed)


def swiglu(gate: Array, up: Array) -> Array:
    return np.asarray(gate / (1 + np.exp(-gate)) * up)


def assert_close(path: Path, wanted: Array, limit: float = FLOAT_LIMIT) -> None:
    found = np.load(path)
    assert (found.dtype, found.shape) == (np.float32, wanted.shape)
    assert ((found - wanted) ** 2).sum() <= limit * (wanted**2).sum()


@pytest.fixture
def model(tmp_path: Path) -> Path:
    save_file(layer("w"), tmp_path / "model.safetensors", metadata={"format": "pt"})
    np.save(tmp_path / "x.npy", noise(3, K))
    return tmp_path / "model.safetensors"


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


# ---- Checkpoints


@pytest.mark.parametrize(("ending", "dtype"), [("_scale", SCALE), ("_scale_inv", np.uint8)])
def test_scales_may_have_either_name_and_type_and_lie_in_another_shard(model: Path, ending: str, dtype: type) -> None:
    tensors = layer("w")
    first, second = (model.with_name(f"model-0000{i}-of-000003.safetensors") for i in (1, 3))
    bias = noise(N).astype(ml_dtypes.bfloat16)
    save_file({"w.weight": tensors["w.weight"], "w.bias": bias}, first)
    assert "without a tensor NAME_scale" in refusal(*run_args(first, "w.weight"))
    save_file({"w.weight" + ending: tensors["w.weight_scale"].view(dtype)}, second)
    quantjit(*run_args(second, "w.weight"), "--bias")
    assert_close(model.with_name("y.npy"), noise(3, K) @ weights_of(tensors, "w").T + bias.astype(np.float64))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_float_tensors_are_read_too(model: Path, dtype: type) -> None:
    weights: Array = noise(N, K).astype(dtype)
    save_file({"w": weights}, model)
    quantjit(*run_args(model))
    assert_close(model.with_name("y.npy"), noise(3, K) @ weights.astype(np.float64).T)


def test_experts_are_stacked_in_the_order_of_their_numbers(model: Path) -> None:
    tensors = {name: data for i in range(EXPERTS) for name, data in feed_forward(f"{MLP}experts.{i}.", i).items()}
    save_file(tensors, model)
    ids = np.array([[10, 2, 1], [0, 10, 9], [3, 4, 5]])
    np.save(model.with_name("ids.npy"), ids)
    args = [*run_args(model, MLP + "experts.up_proj.weight"), "--experts", model.with_name("ids.npy")]
    stack = np.stack([weights_of(tensors, f"{MLP}experts.{i}.up_proj") for i in range(EXPERTS)])
    for more in ([], ["--unpacked", "--scales", "128x4"]):
        quantjit(*args, *more)
        assert_close(model.with_name("y.npy"), np.einsum("tk,tsnk->tsn", noise(3, K), stack[ids]))
    quantjit(*run_args(model, MLP + "experts.7.up_proj.weight"))
    assert_close(model.with_name("y.npy"), noise(3, K) @ stack[7].T)

    assert "num_experts_per_tok" in quantjit("info", model).stdout
    model.with_name("config.json").write_text(json.dumps({"num_experts_per_tok": TOP_K}))
    matmuls = json.loads(quantjit("info", model, "--json").stdout)["matmuls"]
    up, down = f"{K}x{N}x{EXPERTS}x{TOP_K}", f"{N}x{K}x{EXPERTS}x{TOP_K}"
    found = {(one["kind"], one["shape"]) for one in matmuls}
    assert found == {("plain", up), ("gated", up), ("plain", down), ("combined", down)}

    part = model.replace(model.with_name("model-00001-of-00002.safetensors"))
    assert "no tensor named" in refusal(*run_args(part, MLP + "experts.up_proj.weight"))


def test_prewarm_leaves_all_that_checking_a_checkpoint_needs(model: Path, tmp_path: Path) -> None:
    save_file(feed_forward() | {"model.norm.weight": noise(K), "steps": np.arange(3)}, model)
    options = ["--types", "mxfp8", "--scales", "128x4"]
    cache = tmp_path / "cache"
    report = json.loads(quantjit("prewarm", model, *options, "--target", "cpu", "--json", cache_dir=cache).stdout)
    skipped = {one["name"]: one["reason"] for one in report["skipped"]}
    assert skipped == {"model.norm.weight": "not a matrix", "steps": "no kernels for I64"}
    result = quantjit("check", model, *options, "--device", "cpu", cache_dir=cache, no_compile=1)
    assert f"{MLP}gate_proj.weight+{MLP}up_proj.weight" in result.stdout


def test_other_kinds_of_fp8_are_not_taken_for_mxfp8(model: Path) -> None:
    codes = layer("w")["w.weight"]
    for scales in (np.ones((1, 2), np.float32), np.ones((N, K // 32), np.float32), np.ones((K // 32, N), np.uint8)):
        save_file({"w.weight": codes, "w.weight_scale_inv": scales}, model)
        wanted = f"scales of shape {scales.shape}, where MXFP8 has U8 or F8_E8M0 of shape ({N}, {K // 32})"
        assert wanted in refusal(*run_args(model, "w.weight"))
    save_file(layer("w") | {"w.weight": codes.view(ml_dtypes.float8_e5m2)}, model)
    assert "no kernels for F8_E5M2" in refusal(*run_args(model, "w.weight"))


def test_a_gguf_file_cannot_hold_mxfp8(model: Path) -> None:
    path = write_model(model.with_name("m.gguf"), {"w": (noise(N, K), Type.F32)})
    path.write_bytes(path.read_bytes().replace(struct.pack("<QQI", K, N, 0), struct.pack("<QQI", K, N, 1000)))
    assert "no kernels for type 1000" in refusal(*run_args(path))


def with_header(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode() + bytes(64)


def with_entry(**changes: object) -> bytes:
    return with_header(json.dumps({"w": {"dtype": "F32", "shape": [2, 8], "data_offsets": [0, 64]} | changes}))


BAD_FILES: dict[str, Callable[[bytes], bytes]] = {
    "cut off inside its header": lambda data: data[:40],
    "lies past the end of the file": lambda data: data[:-1],
    "not a JSON object": lambda data: data.replace(b":", b";", 1),
    "lacks the dtype, shape": lambda _: with_entry(shape=[2, -8]),
    "shape or data_offsets": lambda _: with_header('{"w": 3}'),
    "impossible shape": lambda _: with_entry(shape=[1 << 40, 1 << 40]),
    "more than 8 dimensions": lambda _: with_entry(shape=[1] * 9),
    "ends before it begins": lambda _: with_entry(data_offsets=[64, 0]),
    "has 64 bytes, and its dtype and shape need 16": lambda _: with_entry(dtype="F8_E4M3"),
    "limit of 1048576 tensors": lambda _: with_header('{"w":' + "[" * (4 << 20)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_checkpoint_is_named(model: Path, cause: str) -> None:
    model.write_bytes(BAD_FILES[cause](model.read_bytes()))
    assert cause in refusal(*run_args(model, "w.weight")).partition('model.safetensors": ')[2]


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

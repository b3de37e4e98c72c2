"""The command on gated matmuls and mixtures of experts, against NumPy on the gguf package's weights."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import pytest
from command import (
    FLOAT_LIMIT,
    INT8_LIMIT,
    Array,
    K,
    N,
    Tensor,
    noise,
    nvfp4_blocks,
    quantjit,
    refusal,
    rows_of,
    run_args,
    write_model,
)
from gguf import GGMLQuantizationType as Type

EXPERTS, TOP_K, TOKENS = 5, 3, 7


def clamped(gate: Array, up: Array, limit: float = 7, alpha: float = 1.702, offset: float = 1) -> Array:
    gate = np.minimum(gate, limit)
    return np.asarray(gate / (1 + np.exp(-alpha * gate)) * (np.clip(up, -limit, limit) + offset))


ACTIVATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "geglu": lambda gate, up: gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up,
    "swiglu-clamped": clamped,
}


def matrix(kind: Type, *shape: int, seed: int = 0) -> Tensor:
    """Its products with K standard normal values have a deviation of 4, and so reach the clamp."""
    return gguf.quantize(np.random.default_rng(seed).standard_normal(shape, np.float32) / 4, kind), kind


def floats(values: Array) -> Tensor:
    return values.astype(np.float32), Type.F32


def routes(*shape: int) -> Array:
    """Skewed, with one expert twice for some tokens."""
    return np.minimum(np.random.default_rng(3).integers(2 * EXPERTS, size=shape), EXPERTS - 1)


def dense(x: Array, tensor: Tensor) -> Array:
    return np.asarray(np.matmul(x, gguf.dequantize(*tensor).T, dtype=np.float64))


def routed(x: Array, tensor: Tensor, ids: Array) -> Array:
    per_slot = x if x.ndim > ids.ndim else x[..., None, :]
    return np.asarray(np.matmul(gguf.dequantize(*tensor)[ids], per_slot[..., None], dtype=np.float64)[..., 0])


def with_files(model: Path, tensor: str, x: Array, **files: Array) -> list[object]:
    """The arguments of a run, with each array saved for the option of its name."""
    np.save(model.with_name("x.npy"), x)
    args = run_args(model, tensor)
    for name, values in files.items():
        np.save(path := model.with_name(f"{name}.npy"), values)
        args += [f"--{name.replace('_', '-')}", path]
    return args


def assert_gives(
    model: Path, args: list[object], expected: Array, limit: float = FLOAT_LIMIT, **settings: object
) -> str:
    messages = quantjit(*args, status=0, **({"int8": 0} | settings)).stderr
    y = np.load(model.with_name("y.npy"))
    assert (y.dtype, y.shape) == (np.float32, expected.shape)
    assert np.sum((y - expected) ** 2) <= limit * np.sum(expected**2)
    return messages


STACK = matrix(Type.Q8_0, EXPERTS, N, K)


@pytest.fixture
def stack(tmp_path: Path) -> Path:
    tensors = {"w": STACK, "dense": matrix(Type.Q8_0, N, K), "odd": matrix(Type.F32, 3, K)}
    return write_model(tmp_path / "m.gguf", tensors | {"deep": floats(noise(2, 2, 2, K))})


# ---- run


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("up_kind", [Type.Q8_0, Type.F16], ids=lambda kind: kind.name)
def test_run_gates_with_an_up_tensor(tmp_path: Path, activation: str, up_kind: Type) -> None:
    gate, up, x = matrix(Type.Q8_0, N, K), matrix(up_kind, N, K, seed=1), noise(2, TOKENS, K)
    model = write_model(tmp_path / "m.gguf", {"gate": gate, "up": up})
    args = [*with_files(model, "gate", x), "--up", "up", "--activation", activation]
    assert_gives(model, args, ACTIVATIONS[activation](dense(x, gate), dense(x, up)))


def test_run_gates_a_fused_weight_with_its_bias_and_clamp(tmp_path: Path) -> None:
    weight, bias, x = matrix(Type.Q8_0, 2 * N, K), noise(2 * N), noise(TOKENS, K)
    model = write_model(tmp_path / "m.gguf", {"w.weight": weight, "w.bias": floats(bias)})
    args = [*with_files(model, "w.weight", x), "--fused-weight", "--activation", "swiglu-clamped"]
    gate, up = np.hsplit(dense(x, weight), 2)
    assert_gives(model, args, clamped(gate, up))
    gate, up = np.hsplit(dense(x, weight) + bias, 2)
    assert_gives(model, [*args, "--bias", "--clamp", "2.5,1,0.25"], clamped(gate, up, 2.5, 1, 0.25))
    assert_gives(model, [*args, "--bias", "--clamp", "inf,1,0.25"], clamped(gate, up, np.inf, 1, 0.25))


@pytest.mark.parametrize("dtype", ["<i4", "<i8", ">i8", "i1", "u1", ">u2", "<u8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_run_reads_every_type_of_ids(stack: Path, dtype: str, order: Literal["C", "F"]) -> None:
    x, ids = noise(TOKENS, K), routes(TOKENS, TOP_K)
    assert_gives(stack, with_files(stack, "w", x, experts=np.asarray(ids, dtype, order)), routed(x, STACK, ids))


@pytest.mark.parametrize("tokens", [(TOKENS,), (TOP_K,), (2, TOKENS), (0,)], ids=str)
@pytest.mark.parametrize("per_slot", [False, True])
def test_run_takes_a_row_for_each_token_or_slot_and_combines(
    stack: Path, tokens: tuple[int, ...], per_slot: bool
) -> None:
    ids, shares = routes(*tokens, TOP_K), noise(*tokens, TOP_K)
    x = noise(*(ids.shape if per_slot else tokens), K)
    slots = routed(x, STACK, ids)
    assert_gives(stack, with_files(stack, "w", x, experts=ids), slots)
    assert_gives(
        stack, with_files(stack, "w", x, experts=ids, slot_weights=shares), (shares[..., None] * slots).sum(-2)
    )


@pytest.mark.parametrize(
    ("dtype", "stray"), [("i1", -1), ("i4", EXPERTS), ("i8", (1 << 32) + 1), ("i8", 1 - (1 << 32))]
)
def test_run_gives_zero_for_an_id_that_is_no_experts(stack: Path, dtype: str, stray: int) -> None:
    x, ids = noise(TOKENS, K), routes(TOKENS, TOP_K).astype(dtype)
    expected = routed(x, STACK, ids)
    ids[2, 1], expected[2, 1] = stray, 0
    assert "1 slot had an id outside 0 to 4" in assert_gives(stack, with_files(stack, "w", x, experts=ids), expected)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.usefixtures("emulation")
def test_run_applies_each_experts_multiplier_and_bias(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, device: str
) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "8.6:4")
    x, ids = noise(TOKENS, K), routes(TOKENS, TOP_K)
    blocks = nvfp4_blocks(2 * EXPERTS * N).reshape(2, EXPERTS, N, -1)
    scales, biases = np.linspace(0.005, 0.03, 2 * EXPERTS).reshape(2, EXPERTS), noise(2, EXPERTS, N)
    tensors: dict[str, Tensor] = {}
    halves = []
    for name, data, scale, bias in zip(("gate", "up"), blocks, scales, biases, strict=True):
        tensors |= {f"{name}.weight": (data, Type.NVFP4), f"{name}.scale": floats(scale), f"{name}.bias": floats(bias)}
        halves.append(routed(x, (data, Type.NVFP4), ids) * scale[ids, None] + bias[ids])
    model = write_model(tmp_path / "m.gguf", tensors)
    args = [device if arg == "cpu" else arg for arg in with_files(model, "gate.weight", x, experts=ids)]
    plan = {"plan": "decode with=f16 tokens=1"} if device != "cpu" else {}
    args += ["--up", "up.weight", "--activation", "geglu", "--bias"]
    assert f"on {device}" in assert_gives(model, args, ACTIVATIONS["geglu"](*halves), FLOAT_LIMIT, **plan)


def test_run_gives_fused_experts_the_scale_that_llama_cpp_does(tmp_path: Path) -> None:
    x, ids, scale = noise(TOKENS, K), routes(TOKENS, TOP_K), np.linspace(0.005, 0.03, EXPERTS)
    fused, name = (
        (nvfp4_blocks(EXPERTS * 2 * N).reshape(EXPERTS, 2 * N, -1), Type.NVFP4),
        "blk.0.ffn_gate_up_exps.weight",
    )
    model = write_model(tmp_path / "m.gguf", {name: fused, "blk.0.ffn_up_exps.scale": floats(scale)})
    args = [*with_files(model, name, x, experts=ids), "--fused-weight", "--activation", "swiglu"]
    assert_gives(model, args, ACTIVATIONS["swiglu"](*np.split(routed(x, fused, ids) * scale[ids, None], 2, axis=-1)))
    write_model(model, {name: fused, "blk.0.ffn_up_exps.scale": floats(scale[1:])})
    assert "one F32 value for each expert" in refusal(*args)


IDS = routes(TOKENS, TOP_K)
BAD_FILES: dict[str, dict[str, Array]] = {
    'experts.npy": its dtype is float32; indices must be integers': {"experts": IDS.astype(np.float32)},
    "its dtype is bool": {"experts": IDS > 0},
    "its shape is (3, 7), but an input of shape (7, 256) takes ids of shape (7, top_k)": {"experts": IDS.T},
    "its shape is (7,)": {"experts": IDS[:, 0]},
    "top_k, must be from 1": {"experts": IDS[:, :0]},
    "but that of the ids is (7, 3)": {"experts": IDS, "slot_weights": noise(TOKENS, EXPERTS)},
    'slot_weights.npy": its dtype is int64': {"experts": IDS, "slot_weights": IDS},
    "choose among them with --experts": {},
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_run_names_bad_routes(stack: Path, cause: str) -> None:
    assert cause in refusal(*with_files(stack, "w", noise(TOKENS, K), **BAD_FILES[cause]))
    assert not stack.with_name("y.npy").exists()


@pytest.mark.parametrize(
    ("tensor", "more", "status", "cause"),
    [
        ("dense", "--up odd --activation swiglu", 1, "one shape"),
        ("dense", "--up dense", 2, "--activation"),
        ("dense", "--activation swiglu", 1, "--up TENSOR or --fused-weight"),
        ("dense", "--up dense --activation relu", 2, "swiglu-clamped"),
        ("dense", "--up dense --activation swiglu --clamp 7,1,1", 1, "--clamp needs"),
        ("dense", "--up dense --activation swiglu-clamped --clamp 7,1", 2, "LIMIT,ALPHA,OFFSET"),
        ("dense", "--up dense --activation swiglu-clamped --clamp 7,inf,1", 2, "LIMIT,ALPHA,OFFSET"),
        ("dense", "--experts ids.npy", 1, "has no experts"),
        ("dense", "--bias", 1, "has no bias"),
        ("odd", "--fused-weight --activation swiglu", 1, "odd number of rows"),
        ("deep", "--experts ids.npy", 1, "more than three dimensions"),
    ],
)
def test_run_names_options_that_do_not_fit(stack: Path, tensor: str, more: str, status: int, cause: str) -> None:
    assert cause in refusal(*with_files(stack, tensor, noise(TOKENS, K)), *more.split(), status=status)


def test_run_does_not_overwrite_its_ids(stack: Path) -> None:
    np.save(output := stack.with_name("y.npy"), IDS)
    assert "overwrite" in refusal(*with_files(stack, "w", noise(TOKENS, K)), "--experts", output)


# ---- What a model holds

WIDTH = 64
LAYERS = {
    "blk.0.ffn_gate": matrix(Type.Q8_0, WIDTH, K),
    "blk.0.ffn_up": matrix(Type.Q4_0, WIDTH, K, seed=1),
    "blk.0.ffn_down": matrix(Type.Q8_0, K, WIDTH),
    "blk.1.ffn_up": matrix(Type.Q8_0, 2 * WIDTH, K),  # as in Phi-3
    "blk.1.ffn_down": matrix(Type.Q8_0, K, WIDTH),
    "blk.2.ffn_up": matrix(Type.Q8_0, WIDTH, K),  # as in GPT-2, with no gate
    "blk.2.ffn_down": matrix(Type.Q8_0, K, WIDTH),
    "blk.3.attn_k_b": matrix(Type.Q8_0, EXPERTS, WIDTH, K),  # one matrix for each head
    "blk.3.ffn_gate_inp": matrix(Type.Q8_0, EXPERTS, K),
    "blk.3.ffn_gate_exps": matrix(Type.Q8_0, EXPERTS, WIDTH, K),
    "blk.3.ffn_up_exps": matrix(Type.Q8_0, EXPERTS, WIDTH, K, seed=1),
    "blk.3.ffn_down_exps": matrix(Type.Q8_0, EXPERTS, K, WIDTH),
    "blk.3.ffn_gate_shexp": matrix(Type.Q8_0, WIDTH, K),
    "blk.3.ffn_up_shexp": matrix(Type.Q8_0, WIDTH, K, seed=1),
    "blk.4.ffn_gate_up_exps": matrix(Type.Q8_0, EXPERTS, 2 * WIDTH, K),
}


def write_layers(path: Path, experts_used: int = TOP_K, split: bool = False) -> Path:
    tensors = {f"{name}.weight": tensor for name, tensor in LAYERS.items()}
    tensors["blk.3.ffn_up_exps.bias"] = floats(noise(EXPERTS, WIDTH))
    write_model(path, tensors, split=split, experts_used=experts_used)
    return max(path.parent.glob("*.gguf"))


def described(model: Path) -> dict[str, Any]:
    return dict(json.loads(quantjit("info", model, "--json").stdout))


@pytest.mark.parametrize("split", [False, True])
def test_info_finds_gates_and_experts(tmp_path: Path, split: bool) -> None:
    model = write_layers(tmp_path / "m.gguf", split=split)
    found = described(model)
    assert {
        (matmul["kind"], matmul["format"], matmul["shape"], *(name.removesuffix(".weight") for name in names))
        for matmul in found["matmuls"]
        for names in matmul["tensors"]
        if matmul["kind"] != "plain" or matmul["shape"].count("x") > 1
    } == {
        ("gated", "Q8_0+Q4_0", "256x64", "blk.0.ffn_gate", "blk.0.ffn_up"),
        ("gated, fused weight", "Q8_0", "256x64", "blk.1.ffn_up"),
        ("gated", "Q8_0", "256x64", "blk.3.ffn_gate_shexp", "blk.3.ffn_up_shexp"),
        ("gated", "Q8_0", "256x64x5x3", "blk.3.ffn_gate_exps", "blk.3.ffn_up_exps"),
        ("plain", "Q8_0", "256x64x5x3", "blk.3.ffn_gate_exps"),
        ("plain", "Q8_0", "256x64x5x3", "blk.3.ffn_up_exps"),
        ("plain", "Q8_0", "64x256x5x3", "blk.3.ffn_down_exps"),
        ("combined", "Q8_0", "64x256x5x3", "blk.3.ffn_down_exps"),
        ("plain", "Q8_0", "256x128x5x3", "blk.4.ffn_gate_up_exps"),
        ("gated, fused weight", "Q8_0", "256x64x5x3", "blk.4.ffn_gate_up_exps"),
    }
    assert {tensor["name"]: tensor["skipped"] for tensor in found["tensors"] if tensor["skipped"]} == {
        "blk.3.attn_k_b.weight": "a stack of matrices that are not experts",
        "blk.3.ffn_up_exps.bias": "not the weights of a matmul",
    }
    assert "blk.3.ffn_gate_exps.weight+blk.3.ffn_up_exps.weight" in quantjit("info", model).stdout


def test_experts_are_skipped_if_the_model_does_not_say_how_many_a_token_uses(tmp_path: Path) -> None:
    tensors = described(write_layers(tmp_path / "m.gguf", experts_used=0))["tensors"]
    reasons = [tensor["skipped"] for tensor in tensors if tensor["name"].endswith("_exps.weight")]
    assert ["expert_used_count" in reason for reason in reasons] == [True] * 4


@pytest.mark.usefixtures("emulation")
def test_info_counts_each_tensor_once_and_says_what_is_not_fused(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "8.6:4")
    (gpu,) = described(write_layers(tmp_path / "m.gguf"))["memory"]["gpus"]
    in_file = sum(data.nbytes for data, _ in LAYERS.values())
    assert in_file < gpu["weight_bytes"] < 1.5 * in_file  # packing pads short rows
    assert [one["tensors"] for one in gpu["unfused"]] == ["blk.0.ffn_gate.weight+blk.0.ffn_up.weight"]


def test_prewarm_serves_every_use_of_a_models_feed_forward_layers(tmp_path: Path) -> None:
    model, cache = write_layers(tmp_path / "m.gguf"), tmp_path / "cache"
    quantjit("prewarm", model, "--target", "cpu", cache_dir=cache)
    x, hidden, shares = noise(TOKENS, K), noise(TOKENS, TOP_K, WIDTH), noise(TOKENS, TOP_K)
    gate, up = (routed(x, LAYERS[f"blk.3.ffn_{name}_exps"], IDS) for name in ("gate", "up"))
    warm = {"int8": 1, "cache_dir": cache, "no_compile": 1}
    for activation, formula in ACTIVATIONS.items():
        args = with_files(model, "blk.3.ffn_gate_exps.weight", x, experts=IDS)
        args += ["--up", "blk.3.ffn_up_exps.weight", "--activation", activation]
        assert_gives(model, args, formula(gate, up), 2 * INT8_LIMIT, **warm)
    args = with_files(model, "blk.3.ffn_down_exps.weight", hidden, experts=IDS, slot_weights=shares)
    expected = np.einsum("ts,tsn->tn", shares, routed(hidden, LAYERS["blk.3.ffn_down_exps"], IDS))
    assert_gives(model, args, expected, INT8_LIMIT, **warm)

    text = quantjit("check", model, "--device", "cpu", "--csv", status=0, **warm).stdout
    assert {row["operation"] for row in csv.DictReader(io.StringIO(text))} == {
        "matmul",
        "matmul+per-slot",
        "matmul+per-slot+combine",
        "swiglu",
        "swiglu+fused-weight",
    }


def test_prewarm_for_a_gpu_serves_every_activation(tmp_path: Path) -> None:
    prewarm = ["prewarm", "--target", "sm_90a", "--format", "q8_0", "--shape", "256x64x5x3", "--check", "--json"]

    def missing(activations: str) -> int:
        result = quantjit(*prewarm, "--activation", activations, status=1, cache_dir=tmp_path)
        return int(json.loads(result.stdout)["missing"])

    assert missing("swiglu") == missing("swiglu,geglu,swiglu-clamped") < missing("swiglu,none")


# ---- check, bench and emit


@pytest.mark.parametrize("name", ["blk.3.ffn_up_exps", "blk.4.ffn_gate_up_exps"])
def test_check_fails_on_a_wrong_row_of_the_last_expert(tmp_path: Path, name: str) -> None:
    values = noise(EXPERTS, 2 * WIDTH, K)
    tensors = {"blk.3.ffn_gate_exps.weight": floats(values), f"{name}.weight": floats(values)}
    tensors[f"{name}.weight"][0][-1, -2, 0] = np.nan
    rows = rows_of("check", write_model(tmp_path / "m.gguf", tensors, experts_used=TOP_K), "--tokens", 5, status=1)
    assert all((row["result"] == "FAILED") == (name in row["tensor"]) for row in rows)
    assert len(rows) == 3


@pytest.mark.parametrize(("gate", "up"), [("f16", "q8_0"), ("q8_0", "f16")])
def test_check_allows_a_mixed_pair_the_error_of_either(gate: str, up: str) -> None:
    rows = rows_of("check", "--format", gate, "--up-format", up, "--activation", "geglu", "--shape", "256x200x4x2")
    assert all(FLOAT_LIMIT < float(row["nmse"]) < float(row["limit"]) < 3 * INT8_LIMIT for row in rows)


def test_a_bare_check_has_every_form_on_every_family() -> None:
    formats = [entry["name"] for entry in json.loads(quantjit("info", "--json").stdout)["formats"]][3:10]
    options = ["--tokens", 5, "--operation", "matmul", "--layout", "packed", "--types", "f32"]
    rows = rows_of("check", "--format", ",".join(formats), *options)
    forms = {(row["operation"], row["shape"].count("x") > 1) for row in rows}
    assert forms == {
        ("matmul", False),
        ("siblings", False),
        ("swiglu", False),
        ("geglu+fused-weight", False),
        ("swiglu-clamped+fused-weight", False),
        ("matmul", True),
        ("matmul+per-slot+combine", True),
        ("swiglu-clamped", True),
        ("swiglu+fused-weight+per-slot+combine", True),
    }
    for family in ("host-stream", "host-panel"):
        assert {row["operation"] for row in rows if row["plan"].startswith(family)} == {name for name, _ in forms}


@pytest.mark.parametrize(
    ("more", "operations", "matrices"),
    [("--activation swiglu --per-slot", ["swiglu+per-slot"], 2), ("--block", ["block", "unfused-block"], 3)],
)
def test_bench_counts_the_experts_that_it_touches(more: str, operations: list[str], matrices: int) -> None:
    rows = rows_of("bench", "--format", "q8_0", "--shape", "256x64x4x2", "--tokens", "1,32", *more.split())
    assert [(row["shape"], row["operation"]) for row in rows] == [("256x64x4x2", name) for name in operations] * 2
    for row in rows:
        us, tokens, count = float(row["us"]), int(row["tokens"]), matrices * 256 * 64
        touched = 2 if tokens == 1 else 4
        assert float(row["gb_per_s"]) == pytest.approx(touched * count * 34 / 32 / us / 1e3, rel=0.01, abs=0.06)
        assert float(row["tflop_per_s"]) == pytest.approx(2 * count * 2 * tokens / us / 1e6, 0.01, 6e-4)


def test_emit_writes_gated_and_expert_kernels() -> None:
    def kernel(*more: str) -> set[str]:
        source = quantjit("emit", "--format", "q4_k", "--target", "sm_90a", "--tokens", 512, *more).stdout
        return {"gated", "experts"} & set(source.partition("QJ_KERNEL(")[2].partition(",")[0].split("_"))

    assert kernel("--shape", "2048x768") == set()
    assert kernel("--shape", "2048x768", "--activation", "geglu") == {"gated"}
    assert kernel("--shape", "2048x768x128x8") == {"experts"}
    assert kernel("--shape", "2048x768x128x8", "--activation", "swiglu", "--fused-weight") == {"gated", "experts"}


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ("bench --format f16 --shape 32x32x8", 2, "KxNxEXPERTSxTOPK"),
        ("bench --format f16 --shape 32x32x2x8", 2, "TOPK at most EXPERTS"),
        ("bench --format f16 --shape 32x32x5000x8", 2, "at most 4096"),
        ("bench --format f16 --shape 32x32x8x8 --tokens 16777216", 1, "at most 2097152 tokens"),
        ("bench --format f16 --shape 32x32 --combine", 1, "a shape with experts"),
        ("bench --format f16 --shape 32x32 --fused-weight", 2, "--activation"),
        ("bench --format q4_k --shape 256x32 --block", 1, "down matrix"),
        ("bench --format f16 --shape 32x32 --activation swiglu --up-format q4_k", 1, "multiple of 256"),
        ("check --format f16 --shape 16777216x16777216x4096x1", 2, "more weights"),
        ("check --activation swiglu", 1, "--shape"),
        ("check model.gguf --combine", 2, "excludes"),
    ],
)
def test_bad_forms(args: str, status: int, cause: str) -> None:
    assert cause in refusal(*args.split(), status=status)

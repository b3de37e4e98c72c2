"""The command on checkpoints that the safetensors package writes."""

import json
import struct
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from command import Array, K, noise, quantjit, refusal, run_args, write_model
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file
from scaled import (
    EXPERTS,
    MLP,
    SCALE,
    TOP_K,
    N,
    assert_close,
    feed_forward,
    layer,
    swiglu,
    weights_of,
    write_checkpoint,
)

STACK = MLP + "experts."
IDS = np.array([[10, 2, 1], [0, 10, 9], [3, 4, 5]])


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return write_checkpoint(tmp_path)


def skipped_in(model: Path) -> dict[str, str | None]:
    return {one["name"]: one["skipped"] for one in json.loads(quantjit("info", model, "--json").stdout)["tensors"]}


def configure(model: Path, **settings: object) -> None:
    model.with_name("config.json").write_text(json.dumps({"num_experts_per_tok": TOP_K} | settings))


def routed_args(model: Path, name: str) -> list[object]:
    np.save(model.with_name("ids.npy"), IDS)
    return [*run_args(model, STACK + name), "--experts", model.with_name("ids.npy")]


def numbered_experts() -> dict[str, Array]:
    return {name: data for i in range(EXPERTS) for name, data in feed_forward(f"{STACK}{i}.", i).items()}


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
    save_file(tensors := numbered_experts(), model)
    args = routed_args(model, "up_proj.weight")
    stack = np.stack([weights_of(tensors, f"{MLP}experts.{i}.up_proj") for i in range(EXPERTS)])
    for more in ([], ["--unpacked", "--scales", "128x4"]):
        quantjit(*args, *more)
        assert_close(model.with_name("y.npy"), np.einsum("tk,tsnk->tsn", noise(3, K), stack[IDS]))
    quantjit(*run_args(model, MLP + "experts.7.up_proj.weight"))
    assert_close(model.with_name("y.npy"), noise(3, K) @ stack[7].T)

    assert "num_experts_per_tok" in quantjit("info", model).stdout
    configure(model)
    matmuls = json.loads(quantjit("info", model, "--json").stdout)["matmuls"]
    up, down = f"{K}x{N}x{EXPERTS}x{TOP_K}", f"{N}x{K}x{EXPERTS}x{TOP_K}"
    found = {(one["kind"], one["shape"]) for one in matmuls}
    assert found == {("plain", up), ("gated", up), ("plain", down), ("combined", down)}


@pytest.mark.parametrize(
    ("dropped", "cause"),
    [
        (["10.up_proj.weight_scale"], "expert 10 is F8_E4M3 (96, 256) without a tensor NAME_scale"),
        (["0.up_proj.weight_scale"], "expert 0 is F8_E4M3"),
        (["10.up_proj.weight", "10.up_proj.weight_scale"], "expert 10 is missing"),
        (["4.up_proj.weight"], "expert 4 is missing"),
        ([], "shard 2 is missing"),
    ],
)
def test_a_stack_that_may_lack_an_expert_is_refused(model: Path, dropped: list[str], cause: str) -> None:
    path = model if dropped else model.with_name("model-00001-of-00002.safetensors")
    save_file({name: data for name, data in numbered_experts().items() if name[len(STACK) :] not in dropped}, path)
    configure(path)
    assert cause in refusal(*routed_args(path, "up_proj.weight"))
    assert cause in refusal("prewarm", path, "--tensor", "*up_proj.weight", "--target", "cpu")


def test_an_unreadable_config_stops_only_what_needs_it(model: Path) -> None:
    save_file(tensors := numbered_experts(), model)
    configure(model, time_step_limit=[0, float("inf")])
    assert all("config.json is not a JSON object" in str(reason) for reason in skipped_in(model).values())
    quantjit(*routed_args(model, "up_proj.weight"))
    stack = np.stack([weights_of(tensors, f"{STACK}{i}.up_proj") for i in range(EXPERTS)])
    assert_close(model.with_name("y.npy"), np.einsum("tk,tsnk->tsn", noise(3, K), stack[IDS]))


@pytest.mark.parametrize("ending", ["", ".weight"])
def test_experts_may_be_one_tensor(model: Path, ending: str) -> None:
    n = K // 2  # which makes gate_up_proj square
    gate_up, bias = noise(EXPERTS, 2 * n, K) / 16, noise(EXPERTS, 2 * n)
    tensors = {"gate_up_proj" + ending: gate_up, "down_proj" + ending: noise(EXPERTS, K, n), "gate_up_proj_bias": bias}
    save_file({STACK + name: data for name, data in tensors.items()}, model)
    configure(model)
    matmuls = json.loads(quantjit("info", model, "--json").stdout)["matmuls"]
    assert {(one["kind"], one["shape"].removesuffix(f"x{EXPERTS}x{TOP_K}")) for one in matmuls} == {
        ("plain", f"{K}x{2 * n}"),
        ("gated, fused weight", f"{K}x{n}"),
        ("plain", f"{n}x{K}"),
        ("combined", f"{n}x{K}"),
    }
    quantjit(*routed_args(model, "gate_up_proj" + ending), "--activation", "swiglu", "--fused-weight", "--bias")
    both = np.einsum("tk,tsnk->tsn", noise(3, K), gate_up[IDS], dtype=np.float64) + bias[IDS]
    assert_close(model.with_name("y.npy"), swiglu(both[..., :n], both[..., n:]))


@pytest.mark.parametrize(
    ("down", "model_type", "cause"),
    [
        ((K // 2, K), "llama4_text", "experts stored transposed"),
        ((K // 2, K), "gpt_oss", "outputs), with gate and up interleaved"),
        ((K, K // 2), "gpt_oss", "experts with gate and up interleaved"),
        (None, "qwen3_moe", "may be stored transposed"),
    ],
)
def test_experts_in_another_order_are_refused(
    model: Path, down: tuple[int, int] | None, model_type: str, cause: str
) -> None:
    tensors = {STACK + "gate_up_proj": noise(EXPERTS, K, K)}
    save_file(tensors | ({STACK + "down_proj": noise(EXPERTS, *down)} if down else {}), model)
    configure(model, model_type=model_type)
    assert cause in refusal(*routed_args(model, "gate_up_proj"))
    reasons = skipped_in(model)
    assert cause in str(reasons[STACK + "gate_up_proj"])
    assert ("transposed" in str(reasons.get(STACK + "down_proj"))) == (down == (K // 2, K))


def test_a_folder_or_an_index_is_told_to_name_a_shard(model: Path) -> None:
    (index := model.with_name("model.safetensors.index.json")).write_text('{"weight_map": {}}')
    for path in (model.parent, index):
        assert "any shard brings the others" in refusal("info", path)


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

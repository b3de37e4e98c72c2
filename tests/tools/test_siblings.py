"""The command on several weights that share an input, against NumPy on the gguf package's weights."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from command import FLOAT_LIMIT, K, noise, quantjit, refusal, rows_of, write_model
from gguf import GGMLQuantizationType as Type

ROLES = {"attn_q": (Type.Q4_0, 96), "attn_k": (Type.F16, 32), "attn_v": (Type.Q8_0, 64)}
WEIGHTS = {f"blk.0.{role}.weight": (gguf.quantize(noise(n, K), kind), kind) for role, (kind, n) in ROLES.items()}
BIASES = {f"blk.0.{role}.bias": (noise(n), Type.F32) for role, (_, n) in ROLES.items()}
Q, KEY, V = WEIGHTS
NAMED = ["--format", "Q4_0", "--shape", "256x96", "--siblings", "F16:32,Q8_0:64"]


@pytest.fixture
def model(tmp_path: Path) -> Path:
    others = {
        "blk.0.attn_v.scale": (np.array([-0.5], np.float32), Type.F32),
        "blk.1.attn_q.weight": WEIGHTS[Q],  # whose K reads another input
        "blk.1.attn_k.weight": (noise(32, K // 2), Type.F32),
        "stack": (noise(2, 32, K), Type.F32),
    }
    np.save(tmp_path / "x.npy", noise(2, 5, K))
    return write_model(tmp_path / "m.gguf", WEIGHTS | BIASES | others)


def run_args(model: Path, tensors: list[str], outputs: str) -> list[object]:
    files = [word for name in outputs for word in ("--output", model.with_name(f"{name}.npy"))]
    return ["run", model, *tensors, "--input", model.with_name("x.npy"), *files, "--device", "cpu"]


@pytest.mark.parametrize("layout", [[], ["--unpacked"]], ids=str)
def test_run_writes_an_output_for_each_tensor(model: Path, layout: list[str]) -> None:
    quantjit(*run_args(model, [Q, KEY, V], "qkv"), "--bias", *layout, int8=0)
    for name, weight, bias, multiplier in zip("qkv", WEIGHTS.values(), BIASES.values(), [1, 1, -0.5], strict=True):
        expected = multiplier * np.matmul(noise(2, 5, K), gguf.dequantize(*weight).T, dtype=np.float64) + bias[0]
        y = np.load(model.with_name(f"{name}.npy"))
        assert y.shape == expected.shape
        assert np.sum((y - expected) ** 2) <= FLOAT_LIMIT * np.sum(expected**2)


def test_run_adds_the_biases_that_there_are(model: Path) -> None:
    bare = "blk.1.attn_q.weight"
    quantjit(*run_args(model, [bare, Q], "bq"), "--bias", int8=0)
    product = np.matmul(noise(2, 5, K), gguf.dequantize(*WEIGHTS[Q]).T, dtype=np.float64)
    for name, expected in (("b", product), ("q", product + noise(96))):
        assert np.sum((np.load(model.with_name(f"{name}.npy")) - expected) ** 2) <= FLOAT_LIMIT * np.sum(expected**2)
    assert "has no bias" in refusal(*run_args(model, [bare, bare], "bq"), "--bias")


def test_run_gives_each_tensor_the_mxfp8_that_it_has_alone(model: Path) -> None:
    def scales(names: str) -> list[object]:
        return [word for name in names for word in ("--output-scales", model.with_name(f"{name}.npy"))]

    quantjit(*run_args(model, [Q, V], "qv"), *scales("st"), "--scales", "128x4")
    quantjit(*run_args(model, [V], "w"), *scales("u"), "--scales", "128x4")
    for together, alone in ("vw", "tu"):
        assert np.array_equal(np.load(model.with_name(f"{together}.npy")), np.load(model.with_name(f"{alone}.npy")))


@pytest.mark.parametrize(
    ("tensors", "outputs", "more", "cause"),
    [
        ([Q, KEY], "q", [], "--output names 1 file for 2 tensors"),
        ([Q], "qk", [], "--output names 2 files for 1 tensor"),
        ([Q, KEY], "qq", [], "would both be written"),
        ([Q, KEY], "qx", [], "which is an input"),
        ([Q, "blk.1.attn_k.weight"], "qk", [], "must have one K"),
        ([Q, "stack"], "qk", [], "must be the only tensor"),
        ([Q] * 5, "abcdq", [], "at most 4 tensors"),
        ([Q, KEY], "qk", ["--activation", "swiglu", "--fused-weight"], "no --activation"),
    ],
)
def test_run_refuses(model: Path, tensors: list[str], outputs: str, more: list[str], cause: str) -> None:
    assert cause in refusal(*run_args(model, tensors, outputs), *more)
    assert not model.with_name("q.npy").exists()


def test_a_model_has_its_siblings_together_and_alone(model: Path) -> None:
    matmuls = json.loads(quantjit("info", model, "--json").stdout)["matmuls"]
    assert [(one["format"], one["shape"], one["tensors"]) for one in matmuls if one["kind"] == "siblings"] == [
        ("Q4_0+F16+Q8_0", "256x96+32+64", [[Q, KEY, V]])
    ]
    rows = rows_of("check", model, "--tokens", "3")
    assert {row["tensor"] for row in rows} >= {Q, KEY, V, f"{Q}+{KEY}+{V}"}
    assert {row["result"] for row in rows} == {"ok"}


def test_prewarm_serves_siblings_on_a_gpu(model: Path, tmp_path: Path, emulation: Path) -> None:
    assert emulation.exists()
    settings = {"cache_dir": tmp_path / "cache", "plan": "decode tokens=1 with=f16"}
    quantjit("prewarm", model, "--tensor", "blk.0.*", "--target", "sm_90a", status=0, **settings)
    assert "siblings_" in quantjit("cache", "list", status=0, **settings).stdout
    checking = ["check", model, "--tensor", "blk.0.*", "--tokens", "3", "--device", "cuda:0"]
    assert "siblings" in quantjit(*checking, status=0, no_compile=1, **settings).stdout


def test_check_finds_a_fault_in_the_last_sibling(tmp_path: Path) -> None:
    spoilt = noise(32, K)
    spoilt[5, 7] = np.nan
    model = write_model(tmp_path / "m.gguf", {Q: WEIGHTS[Q], KEY: WEIGHTS[KEY], V: (spoilt, Type.F32)})
    assert "in output 2, y[0, 5]" in quantjit("check", model, "--tensor", Q, "--device", "cpu", status=1).stderr


def test_bench_times_the_separate_calls_too() -> None:
    rows = rows_of("bench", *NAMED, "--tokens", "1,3")
    assert [(row["operation"], row["tokens"]) for row in rows] == [
        (operation, tokens) for tokens in "13" for operation in ("siblings", "separate")
    ]
    assert {(row["format"], row["shape"]) for row in rows} == {("Q4_0+F16+Q8_0", "256x96+32+64")}
    assert rows[1]["plan"].count("|") == 2


def test_emit_holds_each_format_once_and_no_n() -> None:
    def emit(first: str, shape: str, siblings: str) -> str:
        return quantjit(
            "emit", "--format", first, "--shape", shape, "--siblings", siblings, "--target", "sm_90a"
        ).stdout

    source = emit("Q4_K", "4096x4096", "Q4_K:1024,Q6_K:1024")
    assert source.count("struct Weights") == 2
    assert source == emit("Q6_K", "4096x512", "Q4_K:777")


@pytest.mark.parametrize(
    ("shape", "siblings", "status", "cause"),
    [
        ("256x32", "Q8_0", 2, "not FORMAT:N"),
        ("256x32", "Q9:4", 2, "not one of"),
        ("256x32", "F16:1,F16:2,F16:3,F16:4", 1, "at most 3"),
        ("256x32x4x2", "F16:8", 1, "no experts"),
        ("96x32", "Q4_K:8", 1, "K must be a multiple of 256"),
    ],
)
def test_bad_siblings_are_refused(shape: str, siblings: str, status: int, cause: str) -> None:
    assert cause in refusal("check", "--format", "Q8_0", "--shape", shape, "--siblings", siblings, status=status)

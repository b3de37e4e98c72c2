"""The quantjit command from end to end, on files that the gguf and numpy packages write and read."""

import csv
import io
import json
import struct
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

HOSTILE_NAME = '=cmd|"x",\x1b[2J\u009b'


def weights(kind: Type, n: int = N) -> Tensor:
    if kind in (Type.F32, Type.F16, Type.Q4_0, Type.Q8_0):
        return gguf.quantize(noise(n, K), kind), kind
    # The package cannot quantize to the others, so draw arbitrary blocks and keep those of a sensible size.
    blocks = np.random.default_rng(1).integers(256, size=(100 * n, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(peaks > 1) & (peaks < 8)][:n], kind


def patch(path: Path, old: bytes, new: bytes) -> None:
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def tensor_entry(name: str, kind: int, k: int = K, n: int = N) -> bytes:
    return name.encode() + struct.pack("<IQQI", 2, k, n, kind)


def assert_product(model: Path, x: Array, tensor: Tensor, name: str = "w", **settings: object) -> None:
    """Runs on the x.npy beside the model, which is written here unless it is there already."""
    if not model.with_name("x.npy").exists():
        np.save(model.with_name("x.npy"), x)
    quantjit(*run_args(model, name), status=0, **settings)
    y = np.load(model.with_name("y.npy"))
    expected = np.matmul(x, gguf.dequantize(*tensor).T, dtype=np.float64)
    assert (y.dtype, y.shape) == (np.float32, expected.shape)
    limit = INT8_LIMIT if gguf.GGML_QUANT_SIZES[tensor[1]][0] > 1 else FLOAT_LIMIT
    assert np.sum((y - expected) ** 2) <= limit * np.sum(expected**2)


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return write_model(tmp_path / "model.gguf", {"w": weights(Type.F32)})


@pytest.fixture
def mixed_model(tmp_path: Path) -> Path:
    tensors = {
        "token_embd.weight": weights(Type.Q8_0),
        "blk.0.attn_q.weight": weights(Type.Q4_K),
        "blk.1.attn_q.weight": weights(Type.Q4_K),
        "blk.0.attn_norm.weight": (noise(K), Type.F32),
        "blk.0.ssm_conv1d.weight": (noise(K, 4), Type.F32),
        "blk.0.attn_k_b.weight": (noise(2, 3, K), Type.F32),
        "ids": (np.zeros((2, 2), np.int32), Type.I32),
        "forked": weights(Type.Q4_0),
    }
    path = write_model(tmp_path / "mixed.gguf", tensors)
    patch(path, tensor_entry("forked", Type.Q4_0), tensor_entry("forked", 137))
    return path


# ---- run


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0, Type.Q4_K, Type.IQ4_XS], ids=lambda kind: kind.name)
def test_run_matches_the_gguf_package(tmp_path: Path, kind: Type) -> None:
    tensor = weights(kind)
    assert_product(write_model(tmp_path / "m.gguf", {"before": (noise(3), Type.F32), "w": tensor}), noise(9, K), tensor)


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_run_reads_every_float_layout(model: Path, dtype: str, order: Literal["C", "F"]) -> None:
    assert_product(model, np.asarray(noise(2, 3, K), dtype, order), weights(Type.F32))


@pytest.mark.parametrize("shape", [(K,), (1, K), (0, K), (2, 0, K), (2, 1, 3, K)], ids=str)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_run_reads_every_shape_and_version(model: Path, shape: tuple[int, ...], version: tuple[int, int]) -> None:
    with model.with_name("x.npy").open("wb") as file:
        np.lib.format.write_array(file, noise(*shape), version)
    assert_product(model, noise(*shape), weights(Type.F32))


def save_cut_off(file: io.BytesIO) -> None:
    np.save(file, noise(2, K))
    file.truncate(1000)


BAD_INPUTS: dict[str, Callable[[io.BytesIO], object]] = {
    "int64": lambda file: np.save(file, np.ones((2, K), np.int64)),
    "complex64": lambda file: np.save(file, np.ones((2, K), np.complex64)),
    "object": lambda file: np.save(file, np.ones((2, K), object)),
    "structured": lambda file: np.save(file, np.ones((2, K), [("a", "f4")])),
    ".npz": lambda file: np.savez(file, noise(2, K)),
    "not a .npy file": lambda file: np.savetxt(file, noise(2, K)),
    "empty": lambda _: None,
    "cut off": save_cut_off,
    "(2, 255)": lambda file: np.save(file, noise(2, K - 1)),
    "transposed": lambda file: np.save(file, noise(K, 2)),
    "shape is ()": lambda file: np.save(file, np.float32(1)),
    "range of float32": lambda file: np.save(file, np.full((2, K), 1e300)),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_run_names_a_bad_input_and_keeps_the_old_output(model: Path, cause: str) -> None:
    BAD_INPUTS[cause](content := io.BytesIO())
    model.with_name("x.npy").write_bytes(content.getvalue())
    model.with_name("y.npy").write_text("old")
    assert cause in refusal(*run_args(model)).partition('x.npy": ')[2]
    assert model.with_name("y.npy").read_text() == "old"
    assert {path.name for path in model.parent.iterdir()} == {"model.gguf", "x.npy", "y.npy"}


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ("blk.1.attn_q", 'did you mean "blk.1.attn_q.weight"'),
        ("forked", "no kernels for type 137"),
        ("blk.0.attn_norm.weight", "not a matrix"),
        ("blk.0.attn_k_b.weight", "a stack of matrices"),
    ],
)
def test_run_names_a_bad_tensor(mixed_model: Path, tensor: str, cause: str) -> None:
    assert cause in refusal(*run_args(mixed_model, tensor))


def test_no_command_overwrites_a_model(model: Path) -> None:
    before = model.read_bytes()
    np.save(x := model.with_name("x.npy"), noise(K))
    assert "overwrite" in refusal("run", model, "w", "--input", x, "--output", model)
    assert "not a sample model" in refusal("sample", model)
    assert model.read_bytes() == before


@pytest.mark.parametrize("kind", [Type.NVFP4, Type.Q8_0], ids=lambda kind: kind.name)
def test_run_applies_the_scale_beside_a_tensor(tmp_path: Path, kind: Type) -> None:
    tensor = gguf.quantize(noise(N, K), Type.Q8_0) if kind == Type.Q8_0 else nvfp4_blocks(), kind
    scales = {"a.scale": 0.0075, "a.input_scale": 3.0, "other.scale": 5.0}
    tensors = {name: (np.array([value], np.float32), Type.F32) for name, value in scales.items()}
    path = write_model(tmp_path / "m.gguf", {"a.weight": tensor, "b.weight": tensor} | tensors)
    np.save(path.with_name("x.npy"), x := noise(9, K))
    assert_product(path, x * 0.0075, tensor, "a.weight")
    assert_product(path, x, tensor, "b.weight")


def test_run_takes_no_vector_for_a_multiplier(tmp_path: Path) -> None:
    vector = noise(K), Type.F32
    tensors = {"a.weight": (nvfp4_blocks(), Type.NVFP4), "a.scale": vector, "b.weight": weights(Type.F32)}
    path = write_model(tmp_path / "m.gguf", tensors | {"b.scale": vector})
    assert_product(path, noise(2, K), weights(Type.F32), "b.weight")
    assert '"a.scale" is F32 256, and must be one F32 value' in refusal(*run_args(path, "a.weight"))


# ---- GGUF variants


@pytest.mark.parametrize("alignment", [8, 4096])
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("order", list(gguf.GGUFEndian), ids=lambda order: order.name)
def test_gguf_variants(tmp_path: Path, alignment: int, version: int, order: gguf.GGUFEndian) -> None:
    tensors = {"before": (noise(3), Type.F32), "w": weights(Type.F16)}
    path = write_model(tmp_path / "m.gguf", tensors, alignment, order)
    layout = ">4sI" if order == gguf.GGUFEndian.BIG else "<4sI"
    patch(path, struct.pack(layout, b"GGUF", 3), struct.pack(layout, b"GGUF", version))
    assert_product(path, noise(2, K), tensors["w"])


def test_big_endian_blocks_prewarm_but_do_not_run(tmp_path: Path) -> None:
    path = write_model(tmp_path / "m.gguf", {"w": weights(Type.Q8_0)}, order=gguf.GGUFEndian.BIG)
    assert "1 matmul" in quantjit("prewarm", path, "--target", "cpu").stdout
    assert "big-endian" in refusal(*run_args(path))


def test_shards(tmp_path: Path) -> None:
    tensors = {"a": weights(Type.F16), "w": weights(Type.F32)}
    write_model(tmp_path / "m.gguf", tensors, split=True)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert_product(first, noise(2, K), tensors["w"])
    assert_product(third, noise(2, K), tensors["a"], "a")
    renamed = second.rename(tmp_path / "other.gguf")
    assert f'is missing: "{second}"' in refusal("prewarm", first)
    assert "must end in -00002-of-00003.gguf" in refusal("prewarm", renamed)
    second.write_bytes(third.read_bytes())
    assert "holds shard 3 of 3" in refusal("prewarm", first)


def test_merged_shards_are_one_file(model: Path) -> None:
    key = b"split.count"
    data = bytearray(model.read_bytes())
    data[16] += 2  # two more keys, which add a multiple of the alignment
    data[24:24] = struct.pack("<Q11sIHQ26sIB", len(key), key, 2, 0, 26, b"p" * 26, 0, 0)
    model.write_bytes(data)
    assert_product(model, noise(2, K), weights(Type.F32))


BAD_MODELS: dict[str, Callable[[bytes], bytes]] = {
    "empty": lambda _: b"",
    "Git LFS": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "safetensors": lambda _: struct.pack("<Q", 8) + b'{"a":{}}',
    "cut off inside its header": lambda data: data[:60],
    '"w" lies past the end': lambda data: data[:-1],
    "version 1": lambda data: b"GGUF\1" + data[5:],
    "limit is 1048576": lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:],
    "impossible shape": lambda data: data.replace(tensor_entry("w", 0), tensor_entry("w", 0, 1 << 40, 1 << 40)),
    "block of 32": lambda data: data.replace(tensor_entry("w", 0), tensor_entry("w", Type.Q8_0, 48)),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_named(model: Path, cause: str) -> None:
    model.write_bytes(BAD_MODELS[cause](model.read_bytes()))
    for command in ("info", "prewarm", "bench", "check"):
        assert cause in refusal(command, model).partition('model.gguf": ')[2]


def test_tensor_names_stay_text(tmp_path: Path) -> None:
    path = write_model(tmp_path / "m.gguf", {HOSTILE_NAME: weights(Type.F32), "bad??\x1b": (noise(3), Type.F32)})
    patch(path, b"bad??", b"bad\xff\xe2")
    for args in (["info"], ["prewarm", "--target", "cpu"], ["check", "--device", "cpu"]):
        result = quantjit(*args, path)
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
    names = [tensor["name"] for tensor in json.loads(quantjit("info", path, "--json").stdout)["tensors"]]
    assert names == [HOSTILE_NAME, "bad\ufffd\ufffd\x1b"]
    assert rows_of("check", path)[0]["tensor"].startswith("'=cmd")


# ---- prewarm and cache


def test_prewarm_serves_the_other_commands(mixed_model: Path, tmp_path: Path) -> None:
    cache = tmp_path / "cache"

    def prewarm(*more: str, status: int = 0) -> dict[str, Any]:
        args = ["prewarm", "--target", "cpu", mixed_model, "--json", *more]
        return dict(json.loads(quantjit(*args, status=status, cache_dir=cache).stdout))

    missing = prewarm("--check", status=1)["missing"]
    cold, warm = prewarm(), prewarm("--check")
    assert missing > 0
    assert (cold["compiled"], cold["cached"], warm["compiled"], warm["cached"]) == (missing, 0, 0, missing)
    assert {skipped["name"]: skipped["reason"].split(",")[0] for skipped in cold["skipped"]} == {
        "blk.0.attn_norm.weight": "not a matrix",
        "blk.0.ssm_conv1d.weight": "not the weights of a matmul",
        "blk.0.attn_k_b.weight": "a stack of matrices that are not experts",
        "ids": "no kernels for I32",
        "forked": "no kernels for type 137",
    }
    assert_product(mixed_model, noise(300, K), weights(Type.Q4_K), "blk.1.attn_q.weight", cache_dir=cache, no_compile=1)
    quantjit("check", mixed_model, "--device", "cpu", cache_dir=cache, no_compile=1)
    quantjit("bench", mixed_model, "--device", "cpu", "--tokens", 300, cache_dir=cache, no_compile=1)


@pytest.mark.usefixtures("emulation")
def test_prewarm_says_why_it_passes_over_a_gpu(model: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "3.5:4")
    result = quantjit("prewarm", model)
    assert result.stdout.startswith("cpu:")
    assert "compute capability 3.5" in result.stderr


def test_cache_list_says_when_there_is_no_folder(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("QUANTJIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    assert quantjit("cache", "list").stdout.startswith("No cache folder")


def test_cache_commands(tmp_path: Path) -> None:
    first, second, archive = tmp_path / "first", tmp_path / "second", tmp_path / "archive"
    prewarm = ["prewarm", "--format", "f32", "--shape", f"{K}x{N}", "--target", "cpu"]
    quantjit(*prewarm, cache_dir=first)
    assert "F32" in quantjit("cache", "list", cache_dir=first).stdout
    quantjit("cache", "export", archive, cache_dir=first)
    quantjit("cache", "import", archive, cache_dir=second)
    quantjit(*prewarm, "--check", cache_dir=second)
    quantjit("cache", "verify", cache_dir=second)
    quantjit("cache", "prune", "--keep", 0, cache_dir=second)
    quantjit(*prewarm, "--check", cache_dir=second, status=1)

    entry = max((path for path in first.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert entry.name in quantjit("cache", "verify", cache_dir=first, status=1).stdout
    quantjit("cache", "prune", cache_dir=first)
    quantjit("cache", "verify", cache_dir=first)


# ---- GPUs


@pytest.mark.usefixtures("emulation")
def test_info_shows_each_cards_target_class_and_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "5.2:4:Tesla M40,6.1:4:Tesla P40,8.6:4:GeForce RTX 3090")
    maxwell, pascal, ampere, _ = json.loads(quantjit("info", "--json").stdout)["devices"]
    assert [(card["target"], card["nvrtc"]["version"][:2]) for card in (pascal, ampere)] == [
        ("sm_61", "12"),
        ("sm_86", "13"),
    ]
    text = quantjit("info").stdout
    assert maxwell["problem"] in text
    assert "GeForce RTX 3090 (sm_86, class GeForce)" in text
    assert "for cuda:1, 12." in text
    assert "(compute_75, class GeForce)" in quantjit("info", target="compute_75").stdout


@pytest.mark.usefixtures("emulation")
def test_info_fits_a_model_to_each_card(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    matrix, experts = (noise(1009, K), Type.F32), (noise(2, 3, K), Type.F32)
    tensors = {"a": matrix, "b": matrix, "experts": experts, "ids": (np.zeros(2, np.int32), Type.I32)}
    path = write_model(tmp_path / "m.gguf", tensors)
    monkeypatch.setenv("QJ_EMULATED_GPUS", "8.6:4:Roomy:8192:64,6.1:4:Busy:8192:1,7.5:4:Full:8192:0,3.5:4:Old")

    def memory(*more: object) -> dict[str, Any]:
        return dict(json.loads(quantjit("info", path, "--json", *more, no_compile=1).stdout)["memory"])

    roomy, busy, full, old = memory()["gpus"]
    assert [card["fits"] for card in (roomy, busy, full, old)] == [True, False, False, False]
    assert (roomy["free_bytes"], busy["free_bytes"]) == (64 << 20, 1 << 20)
    assert roomy["weight_bytes"] == 4 * K * (2 * 1024 + 2 * 3)  # rows are padded to tiles of 16
    assert roomy["needed_bytes"] == roomy["weight_bytes"] + roomy["workspace_bytes"]
    assert "out of memory" in full["problem"]
    assert "no kernels" in old["problem"]
    crowded = memory("--tokens", 1 << 20)["gpus"][0]
    assert crowded["workspace_bytes"] >= K << 20
    assert not crowded["fits"]

    text = quantjit("info", path).stdout
    for words in ("512 tokens", "(Roomy): fits", "(Busy): does not fit", "KV cache", "1 tensor whose type"):
        assert words in text


@pytest.mark.usefixtures("emulation")
def test_every_command_says_when_a_card_is_out_of_memory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    path = write_model(tmp_path / "m.gguf", {"w": (noise(2048, K), Type.F32)})
    np.save(path.with_name("x.npy"), noise(K))
    commands: list[list[object]] = [run_args(path)[:-2], ["bench", path], ["check", path]]
    for free, words in ((0, ["a CUDA context needs"]), (1, ["needs", "MiB", "free"])):
        monkeypatch.setenv("QJ_EMULATED_GPUS", f"6.1:4:Busy:8192:{free}")
        for command in commands:
            message = refusal(*command, plan="decode tokens=1").splitlines()[-1]
            assert all(word in message for word in [*words, "cuda:0", "stop other programs"]), message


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


@pytest.mark.usefixtures("emulation")
def test_run_applies_nvfp4s_multiplier_on_a_gpu(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "12.0:4")
    tensor = nvfp4_blocks(), Type.NVFP4
    path = write_model(tmp_path / "m.gguf", {"a.weight": tensor, "a.scale": (np.array([0.0075], np.float32), Type.F32)})
    np.save(path.with_name("x.npy"), x := noise(9, K))
    quantjit(*run_args(path, "a.weight")[:-1], "cuda:0", plan="decode tokens=4 with=f16")
    expected = 0.0075 * np.matmul(x, gguf.dequantize(*tensor).T, dtype=np.float64)
    assert np.sum((np.load(path.with_name("y.npy")) - expected) ** 2) <= FLOAT_LIMIT * np.sum(expected**2)


# ---- The other commands


def test_info_lists_formats_as_gguf_defines_them() -> None:
    formats = json.loads(quantjit("info", "--json").stdout)["formats"]
    text = quantjit("info").stdout
    assert formats
    assert "QUANTJIT_CACHE_DIR" in text
    known = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    known[1000] = ("MXFP8", 32, 33)  # which GGUF cannot hold
    known[42] = ("Q2_0", 64, 18)  # from ggml's source, as the package is older than it
    for entry in formats:
        assert entry["name"] in text
        assert (entry["name"], entry["block_weights"], entry["block_bytes"]) == known[entry["id"]]


def test_emit() -> None:
    problem = ["emit", "--format", "q4_k", "--shape", "4096x4096", "--tokens", 1]
    assert "define " in quantjit(*problem, "--target", "cpu", "--as", "llvm-ir").stdout
    assert "Q4_K" in quantjit(*problem, "--target", "sm_90a", "--as", "source", no_compile=1).stdout
    for form in ("ptx", "cubin"):
        assert "QUANTJIT_NO_COMPILE" in refusal(*problem, "--target", "sm_90a", "--as", form, no_compile=1)
    assert ".target sm_90a" in quantjit(*problem, "--target", "sm_90a", "--as", "ptx").stdout
    assert ".target sm_75" in quantjit(*problem, "--target", "compute_75", "--as", "ptx").stdout
    assert "sm_75 has one" in refusal(*problem, "--target", "compute_75", "--as", "cubin")


def test_emit_serves_every_target_and_format() -> None:
    machine = json.loads(quantjit("info", "--json").stdout)
    targets = [target for target in machine["targets"] if target.startswith(("sm_", "compute_"))]
    for index, entry in enumerate(machine["formats"]):
        problem = ["--format", entry["name"], "--shape", "4096x4096", "--tokens", (1, 8, 512)[index % 3]]
        source = quantjit("emit", *problem, "--target", targets[index % len(targets)]).stdout
        assert f"_{entry['name']}_" in source.partition("QJ_KERNEL(")[2]


def test_emit_follows_the_settings() -> None:
    def kernel(**settings: object) -> str:
        problem = ["--format", "q4_k", "--shape", "4096x4096", "--tokens", 2048, "--target", "sm_75"]
        return quantjit("emit", *problem, status=0, **settings).stdout.partition("QJ_KERNEL(")[2]

    assert kernel().startswith("mma")
    assert kernel(card="GeForce GTX 1660").startswith("dp4a")
    assert kernel(card="GeForce GTX 1660", int8=0).startswith("fma")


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


def test_the_sample_is_a_model_that_gguf_reads(tmp_path: Path) -> None:
    quantjit("sample", path := tmp_path / "sample.gguf")
    quantjit("sample", path)
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.1.attn_v.weight")
    assert_product(path, noise(2, int(tensor.shape[0])), (tensor.data, tensor.tensor_type), tensor.name)


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ("", 2, "prewarm"),
        ("bench --format q9 --shape 32x32", 2, "Q4_K"),
        ("bench --format f16 --shape 32", 2, "KxN"),
        ("bench --format f16 --shape 32x32 --tokens 0", 2, "token count"),
        ("bench --format f16", 1, "--shape"),
        ("bench --format q4_k --shape 32x32", 1, "multiple of 256"),
        ("check --format f16 --shape 16777216x16777216", 1, "of memory"),
        ("check --prewarm sm_1", 1, "sm_1"),
        ("check --prewarm sm_75 --device cpu", 2, "excludes"),
        ("info --tokens 8", 2, "model"),
        ("check --device tpu", 1, "tpu"),
        ("prewarm --format f16 --shape 32x32 --target cpu --target sm_1", 1, "sm_1"),
        ("cache prune --keep -5", 2, "--keep"),
        ("prewarm no-such.gguf", 1, "No such file"),
    ],
)
def test_bad_arguments(args: str, status: int, cause: str) -> None:
    assert cause in refusal(*args.split(), status=status)


@pytest.mark.parametrize("args", ["info", "check", "check --device", "emit --format f16 --shape 32x32 --target"])
def test_an_empty_value_is_not_taken_for_the_default(args: str) -> None:
    assert "it is empty" in refusal(*args.split(), "", status=2)

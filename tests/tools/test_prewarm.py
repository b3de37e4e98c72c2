"""`quantjit prewarm` and `quantjit cache`."""

import json
from pathlib import Path
from typing import Any

import pytest
from command import K, N, assert_product, noise, quantjit, refusal, weights
from gguf import GGMLQuantizationType as Type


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


@pytest.mark.parametrize("options", ["32x40 --types f32:mxfp8", "32x32 --operation dequantize --types mxfp8"])
def test_prewarm_fails_if_there_is_nothing_to_warm(options: str) -> None:
    assert "no matrix" in refusal("prewarm", "--format", "f16", "--shape", *options.split(), "--check")

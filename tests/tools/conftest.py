"""The environment of the command's tests, and two GGUF models."""

import os
from pathlib import Path

import numpy as np
import pytest
from command import K, noise, patch, tensor_entry, weights, write_model
from gguf import GGMLQuantizationType as Type


@pytest.fixture(autouse=True, scope="session")
def _shared_cache(tmp_path_factory: pytest.TempPathFactory) -> None:
    os.environ["QUANTJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def emulation(monkeypatch: pytest.MonkeyPatch) -> Path:
    """Puts the stand-in driver and NVRTC in place of the real ones, and gives the latter's folder."""
    folder = Path(os.environ["QUANTJIT_BIN"]).parents[1] / "emulation"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.setenv("QUANTJIT_NVRTC", str(folder / "nvrtc"))
    return folder / "nvrtc"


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

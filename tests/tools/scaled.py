"""MXFP8 in ml_dtypes' numbers, and the checkpoints that the command is tested on."""

from pathlib import Path

import ml_dtypes
import numpy as np
from command import FLOAT_LIMIT, Array, K, noise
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


def write_checkpoint(folder: Path) -> Path:
    save_file(layer("w"), folder / "model.safetensors", metadata={"format": "pt"})
    np.save(folder / "x.npy", noise(3, K))
    return folder / "model.safetensors"

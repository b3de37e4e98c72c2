"""Parts of a model's graph, with their nodes in the order that llama.cpp gives them."""

from ggml_host import Engine

WIDTH, HIDDEN, EXPERTS, TOP_K = 256, 64, 5, 3


def normed_input(e: Engine, name: str = "x") -> int:
    """Computed, so that its memory is reused as early as can be."""
    return e.expand(e.op("mul", e.op("rms_norm", e.input(name, WIDTH, e.tokens), 1e-6), e.weight("norm", "f32", WIDTH)))


def residual_input(e: Engine) -> int:
    """As small as a block's result, which it would otherwise hide."""
    return e.expand(e.op("scale", e.input("x", WIDTH, e.tokens), 0.01))


def project(e: Engine, name: str, x: int, n: int, kind: str = "q8_0", k: int = WIDTH, extras: bool = False) -> int:
    y = e.op("mul_mat", e.weight(f"{name}.weight", kind, k, n), x)
    if extras:
        y = e.op("add", e.op("mul", y, e.weight(f"{name}.scale", "f32", 1)), e.weight(f"{name}.bias", "f32", n))
    return y


def attention(e: Engine, extras: bool = False) -> list[int]:
    x = normed_input(e)
    q = e.expand(e.op("sqr", project(e, "blk.0.attn_q", x, 96, extras=extras)))
    v = e.expand(e.op("neg", project(e, "blk.0.attn_v", x, 32, "q4_0", extras=extras)))
    return [q, v, e.op("neg", project(e, "blk.0.attn_k", x, 48, extras=extras))]


def activate(e: Engine, name: str, gate: int, up: int) -> int:
    numbers = {"swiglu_oai": (1.702, 0.3), "swiglu_clamp": (0.3,)}
    return e.op(name, gate, up, *numbers.get(name, ()))


def feed_forward(e: Engine, activation: str = "swiglu_split", up_kind: str = "q8_0", extras: bool = False) -> list[int]:
    return [block(e, residual_input(e), "blk.0", activation, up_kind, extras)]


def block(
    e: Engine, residual: int, layer: str, activation: str = "swiglu_split", up_kind: str = "q8_0", extras: bool = False
) -> int:
    x = e.op("rms_norm", residual, 1e-6)
    up = project(e, f"{layer}.ffn_up", x, WIDTH, up_kind, extras=extras)
    hidden = activate(e, activation, project(e, f"{layer}.ffn_gate", x, WIDTH, extras=extras), up)
    return e.op("add", project(e, f"{layer}.ffn_down", hidden, WIDTH, extras=extras), residual)


def one_gated_weight(e: Engine, activation: str = "swiglu") -> list[int]:
    return [e.op(activation, project(e, "blk.0.ffn_up", normed_input(e), 2 * HIDDEN))]


def routed(e: Engine, name: str, x: int, ids: int, k: int, n: int, kind: str = "q8_0", biased: bool = False) -> int:
    y = e.op("mul_mat_id", e.weight(f"blk.0.{name}_exps.weight", kind, k, n, EXPERTS), x, ids)
    return e.op("add_id", y, e.weight(f"blk.0.{name}_exps.bias", "f32", n, EXPERTS), ids) if biased else y


def router(e: Engine) -> int:
    return e.op("view_2d", e.input("ids", EXPERTS, e.tokens), TOP_K, e.tokens, 4 * EXPERTS, 0)


def experts(e: Engine, biased: bool = False, merged: bool = False) -> list[int]:
    residual = residual_input(e)
    ids = e.expand(router(e))
    shares = e.expand(e.op("sqr", e.input("shares", 1, TOP_K, e.tokens)))
    x = e.expand(e.op("reshape_3d", e.op("rms_norm", residual, 1e-6), WIDTH, 1, e.tokens))
    if merged:
        both, row = routed(e, "ffn_gate_up", x, ids, WIDTH, 2 * HIDDEN, biased=biased), 8 * HIDDEN
        gate, up = (e.op("view_3d", both, HIDDEN, TOP_K, e.tokens, row, row * TOP_K, at) for at in (0, row // 2))
    else:
        gate, up = (routed(e, name, x, ids, WIDTH, HIDDEN, biased=biased) for name in ("ffn_gate", "ffn_up"))
    down = routed(e, "ffn_down", e.op("swiglu_split", gate, up), ids, HIDDEN, WIDTH, biased=biased)
    slots, row = e.expand(e.op("mul", down, shares)), 4 * WIDTH
    total, *others = [e.expand(e.op("view_2d", slots, WIDTH, e.tokens, row * TOP_K, row * i)) for i in range(TOP_K)]
    for other in others:
        total = e.expand(e.op("add", total, other))
    return [e.op("add", total, residual)]

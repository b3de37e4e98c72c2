"""The backend against stock ggml, on the CPU and on emulated cards. The trace shows what ran on our kernels."""

import ctypes
import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ggml_host as host
import layer_graphs as layers
import numpy as np
import pytest
from ggml_host import Engine, assert_close, call
from layer_graphs import HIDDEN, WIDTH

pytestmark = host.needs_llama_cpp
Model = Callable[[Engine], Sequence[int]]
TIMED, OTHER_TIMED, UNTIMED, FULL, VIRTUAL = (f"CUDA{i}" for i in range(5))
CARDS = "9.0:2:NVIDIA H100,9.0:2:NVIDIA H100,9.0:2:Other,9.0:2:NVIDIA H100:64:1,9.0:2:GRID H100"
TRACED = {"CPU": "cpu"} | {f"CUDA{i}": f"cuda:{i}" for i in range(5)}


@dataclass
class Bench:
    stock: int
    capture: pytest.CaptureFixture[str]
    log: str = ""
    left_to_ggml: Sequence[str] = ()

    def engine(self, *devices: str, home: Callable[[str], str] | None = None) -> Engine:
        backends = [host.new_backend(name) for name in dict.fromkeys([*devices, "CPU"])]
        return Engine(backends, home or (lambda _: devices[0]))

    def check(self, engine: Engine, model: Model, tokens: int, runs: int = 1) -> list[str]:
        """Compares every run with stock ggml's, and gives the last one's launches."""
        queued = ctypes.CDLL(str(host.CUDA)).take_queued_operations
        queued.restype = ctypes.c_char_p
        reference = Engine([self.stock]).build(model, tokens)
        engine.build(model, tokens)
        self.log = ""
        for seed in range(runs):
            self.log += self.capture.readouterr().err
            queued()
            assert_close(engine.run(seed), reference.run(seed))
        self.left_to_ggml = queued().decode().split()
        trace = self.capture.readouterr().err
        self.log += trace
        return host.launches(trace)


@pytest.fixture(scope="module")
def stock(tmp_path_factory: pytest.TempPathFactory) -> Iterator[int]:
    """A CPU backend from before ours is loaded."""
    settings = {"QUANTJIT_TRACE": "1", "QUANTJIT_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (settings | host.emulated_cards(CARDS)).items():
            patch.setenv(name, value)
        backend = host.new_backend("CPU")
        assert host.load(host.CUDA) and host.load(host.BACKEND) and host.load(host.BACKEND)
        yield backend


@pytest.fixture
def bench(stock: int, capfd: pytest.CaptureFixture[str]) -> Bench:
    return Bench(stock, capfd)


def plain(e: Engine, kind: str = "q8_0") -> list[int]:
    return [layers.project(e, "w", layers.normed_input(e), 40, kind)]


def test_every_format_on_the_cpu(bench: Bench) -> None:
    def both(e: Engine, kind: str) -> list[int]:
        return [
            *plain(e, kind),
            layers.routed(e, "w", e.input("y", WIDTH, 1, e.tokens), layers.router(e), WIDTH, 24, kind),
        ]

    count = 0
    for kind in host.quantized_types():
        engine = bench.engine("CPU")
        for tokens in (1, 19):
            ran = bench.check(engine, partial(both, kind=kind), tokens)
            assert ran == [f"cpu {kind.upper()}"] * 2
            count += len(ran)
    assert count == 25 * 4


BLOCK = ["Q8_0 swiglu", "Q8_0"]
EXPERTS = ["Q8_0 swiglu", "Q8_0 combine"]
FUSED: dict[str, tuple[Model, list[str]]] = {
    "attention": (layers.attention, ["Q8_0 +Q8_0 +Q4_0"]),
    "attention with scales and biases": (partial(layers.attention, extras=True), ["Q8_0 +Q8_0 +Q4_0"]),
    "swiglu": (layers.feed_forward, BLOCK),
    "swiglu with scales and biases": (partial(layers.feed_forward, extras=True), BLOCK),
    "geglu": (partial(layers.feed_forward, activation="geglu_split"), ["Q8_0 geglu", "Q8_0"]),
    "gpt-oss": (partial(layers.feed_forward, activation="swiglu_oai"), ["Q8_0 swiglu-clamped", "Q8_0"]),
    "clamped": (partial(layers.feed_forward, activation="swiglu_clamp"), ["Q8_0 swiglu-clamped", "Q8_0"]),
    "mixed": (partial(layers.feed_forward, up_kind="q4_0"), ["Q8_0+Q4_0 swiglu", "Q8_0"]),
    "one weight": (layers.one_gated_weight, ["Q8_0 swiglu fused-weight"]),
    "experts": (layers.experts, EXPERTS),
    "experts with biases": (partial(layers.experts, biased=True), EXPERTS),
    "experts in one weight": (partial(layers.experts, merged=True), ["Q8_0 swiglu fused-weight", "Q8_0 combine"]),
}


@pytest.mark.parametrize("device", ["CPU", TIMED])
@pytest.mark.parametrize("form", FUSED)
def test_fused_forms(bench: Bench, device: str, form: str) -> None:
    model, expected = FUSED[form]
    engine = bench.engine(device)
    for tokens in (7, 1):  # the second reuses the first's layout of memory
        assert bench.check(engine, model, tokens) == [f"{TRACED[device]} {one}" for one in expected]
        assert not {"ADD", "ADD_ID", "GLU"} & set(bench.left_to_ggml)
    assert all(result.size == 0 for result in engine.build(model, 0).run())
    assert len(bench.check(engine, model, 2)) == len(expected)


def shared_gate(e: Engine, as_output: bool) -> list[int]:
    x = layers.normed_input(e)
    gate = layers.project(e, "gate", x, HIDDEN)
    return [e.op("swiglu_split", gate, layers.project(e, "up", x, HIDDEN)), gate if as_output else e.op("neg", gate)]


def residual_needed_later(e: Engine) -> list[int]:
    residual = layers.residual_input(e)
    return [layers.block(e, residual, "blk.0"), e.op("neg", residual)]


def awkward_input(e: Engine, evenly_spaced: bool) -> list[int]:
    x = e.input("x", WIDTH + 8, e.tokens, 2)
    rows = e.op("view_3d", x, WIDTH, e.tokens, 2, 4 * (WIDTH + 8), 4 * (WIDTH + 8) * e.tokens, 16)
    return [layers.project(e, "w", rows if evenly_spaced else e.op("permute", rows, 0, 2, 1, 3), 40)]


UNFUSED: dict[str, tuple[Model, list[str]]] = {
    "gate is an output": (partial(shared_gate, as_output=True), ["Q8_0"] * 2),
    "gate is used twice": (partial(shared_gate, as_output=False), ["Q8_0"] * 2),
    "residual is needed later": (residual_needed_later, BLOCK),
    "other activation": (partial(layers.feed_forward, activation="reglu_split"), ["Q8_0"] * 3),
    "swapped halves": (partial(layers.one_gated_weight, activation="swiglu_swapped"), ["Q8_0"]),
    "padded rows": (partial(awkward_input, evenly_spaced=True), ["Q8_0"]),
    "permuted rows": (partial(awkward_input, evenly_spaced=False), []),
    "float weights": (partial(plain, kind="f32"), []),
}


@pytest.mark.parametrize("device", ["CPU", TIMED])
@pytest.mark.parametrize("form", UNFUSED)
def test_what_must_not_fuse(bench: Bench, device: str, form: str) -> None:
    model, expected = UNFUSED[form]
    assert bench.check(bench.engine(device), model, 3) == [f"{TRACED[device]} {one}" for one in expected]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(bench: Bench, seed: int) -> None:
    """Whatever is shared, kept or overwritten, each weight is multiplied by once, and the results are ggml's."""

    def model(e: Engine) -> list[int]:
        choose = random.Random(seed)
        values = [layers.normed_input(e)]

        def project(x: int) -> int:
            name = f"blk.{len(values)}.attn_{choose.choice('qkv')}"
            values.append(layers.project(e, name, x, WIDTH, extras=choose.random() < 0.3))
            return values[-1]

        for _ in range(5):
            x, other = choose.choice(values), choose.choice(values)
            match choose.randrange(4):
                case 0:
                    values.append(e.op("add", *choose.sample([project(x), other], 2)))
                case 1:
                    values.append(e.op("swiglu_split", project(x), project(choose.choice([x, x, other]))))
                case _:
                    values.append(e.op("add", e.op("add", project(x), project(x)), project(x)))
            e.expand(values[-1])
        return [values[-1], *choose.sample(values[:-1], 2)]

    engine = bench.engine("CPU")
    ran = bench.check(engine, model, 5)
    weights = sum(1 + one.count("+") + one.count("swiglu") for one in ran)
    assert weights == sum(name.endswith(".weight") for name in engine.weights)
    bench.check(engine, model, 1)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_give_the_same_bits(bench: Bench, threads: int) -> None:
    def model(e: Engine) -> list[int]:
        return [*layers.experts(e), layers.project(e, "wide", layers.normed_input(e, "y"), 4000)]

    engine = bench.engine("CPU").build(model, 40)
    alone = engine.run()
    call("backend_cpu_set_n_threads", engine.backends[0], threads)
    for _ in range(2):
        assert all(np.array_equal(a, b) for a, b in zip(engine.run(), alone, strict=True))


def test_a_reference_backend_stays_stock(bench: Bench) -> None:
    engine = bench.engine("CPU")
    address = call("backend_reg_get_proc_address", call("backend_reg_by_name", "CPU"), "ggml_backend_cpu_set_use_ref")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_bool)(address)(engine.backends[0], True)
    assert bench.check(engine, plain, 2) == []


def test_weights_are_counted_and_an_unsupported_one_is_named(bench: Bench) -> None:
    def model(e: Engine) -> list[int]:
        stacks = [e.weight(f"stack{i}", "q8_0", WIDTH, 8, 2) for i in range(2)]
        return [*layers.attention(e), *(e.op("mul_mat", w, e.input("y", WIDTH, e.tokens, 2)) for w in stacks)]

    bench.check(bench.engine("CPU"), model, 2, runs=2)
    assert bench.log.count("CPU: 3 of 5 quantized weights are accelerated") == 1
    assert bench.log.count("no kernel for the matmul of stack") == 1


@pytest.mark.parametrize("model", [layers.attention, layers.experts])
def test_a_repeated_graph_is_replayed(bench: Bench, model: Model) -> None:
    engine = bench.engine(TIMED)
    for tokens in (2, 3):
        assert bench.check(engine, model, tokens, runs=3) == []
        assert not bench.left_to_ggml
    call("backend_sched_free", engine.scheduler)
    for backend in engine.backends:
        call("backend_free", backend)


def test_a_replay_has_the_clusters_of_its_own_graph(bench: Bench) -> None:
    def model(e: Engine) -> list[int]:
        return [*plain(e), layers.project(e, "router", layers.normed_input(e, "y"), 8, "f32")]

    engine = bench.engine(TIMED)
    for tokens in (2, 3):
        assert bench.check(engine, model, tokens, runs=3) == []


@pytest.mark.parametrize("device", [TIMED, VIRTUAL])
def test_a_replay_outlives_another_graph_unless_the_pool_may_move(bench: Bench, device: str) -> None:
    decoder = bench.engine(device)
    bench.check(decoder, plain, 1, runs=3)
    expected = decoder.run()
    bench.check(Engine(decoder.backends, decoder.home), partial(plain, kind="f32"), 5)
    launched = []
    for _ in range(3):
        assert np.array_equal(decoder.run()[0], expected[0])
        launched.append(len(host.launches(bench.capture.readouterr().err)))
    assert launched == ([1, 1, 0] if device == VIRTUAL else [0, 0, 0])


def test_ggml_captures_its_own_nodes_only_where_that_pays(bench: Bench) -> None:
    def sorts_on_the_host(e: Engine) -> list[int]:
        experts = layers.routed(e, "w", e.input("y", WIDTH, 1, e.tokens), layers.router(e), WIDTH, 8, "f32")
        return [*plain(e), experts]

    for model, tokens, captures in ((plain, 65, False), (sorts_on_the_host, 2, True)):
        assert bench.check(bench.engine(TIMED), model, tokens, runs=3) == ["cuda:0 Q8_0"]
        assert ("CAPTURE" in bench.left_to_ggml) == captures


@pytest.mark.parametrize("device", ["CPU", TIMED])
def test_a_callback_sees_every_matmul_and_its_input(bench: Bench, device: str) -> None:
    """As llama-imatrix must."""

    def seen_by_callback(engine: Engine, model: Model) -> list[host.Array]:
        seen: dict[bytes, list[host.Array]] = {}

        def observe(node: int, is_asking: bool, _: int) -> bool:
            if not is_asking:
                weight, x = host.sources_of(node)[:2]
                seen[call("get_name", weight, gives=ctypes.c_char_p)] = [host.read(x), host.read(node)]
            return bool(call("op_desc", node, gives=ctypes.c_char_p).startswith(b"MUL_MAT"))

        callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)(observe)
        call("backend_sched_set_eval_callback", engine.scheduler, callback, None)
        results = engine.build(model, 3).run()
        assert len(seen) == 3
        return [*results, *(values.view(np.float32) for name in sorted(seen) for values in seen[name])]

    for form in ("attention with scales and biases", "swiglu", "experts with biases"):
        model = FUSED[form][0]
        assert_close(seen_by_callback(bench.engine(device), model), seen_by_callback(Engine([bench.stock]), model))
        assert len(host.launches(bench.capture.readouterr().err)) == 3


def test_a_graph_that_is_aborted_runs_again(bench: Bench) -> None:
    engine = bench.engine("CPU").build(layers.experts, 9)
    expected = engine.run()
    for nodes in range(1, 8):
        answers = iter([False] * nodes)
        abort = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda _, answers=answers: next(answers, True))
        call("backend_cpu_set_abort_callback", engine.backends[0], abort, None)
        assert call("backend_sched_graph_compute", engine.scheduler, engine.graph, gives=ctypes.c_int) == host.ABORTED
        call("backend_cpu_set_abort_callback", engine.backends[0], None, None)
        assert np.array_equal(engine.run()[0], expected[0])


def test_layers_split_over_two_cards_and_the_cpu(bench: Bench) -> None:
    def model(e: Engine) -> list[int]:
        x = layers.residual_input(e)
        for layer in range(3):
            x = layers.block(e, x, f"blk.{layer}")
        return [x]

    devices = ["CPU", TIMED, OTHER_TIMED]
    engine = bench.engine(TIMED, OTHER_TIMED, home=lambda name: devices[int(name[4])])
    assert bench.check(engine, model, 2) == [f"{TRACED[device]} {one}" for device in devices for one in BLOCK]
    assert f"{OTHER_TIMED}: 3 of 3 quantized weights" in bench.log
    assert bench.check(engine, model, 2, runs=3) == [f"cpu {one}" for one in BLOCK]


def stored(engine: Engine, name: str) -> tuple[host.Array, host.Array]:
    """A weight's bytes as they lie in the emulated card's memory, and as the file has them."""
    weight = engine.weights[name]
    size = call("nbytes", weight, gives=ctypes.c_size_t)
    lying = np.frombuffer(ctypes.string_at(call("get_data", weight), size), np.uint8)
    return lying, host.contents(host.quantized_types()["q8_0"], name, call("nelements", weight, gives=ctypes.c_int64))


def test_a_weight_is_packed_in_place_and_reads_back_as_it_was(bench: Bench) -> None:
    engine = bench.engine(TIMED)
    bench.check(engine, plain, 1, runs=3)
    lying, original = stored(engine, "w.weight")
    assert not np.array_equal(lying, original)
    expected = engine.run()
    assert np.array_equal(host.read(engine.weights["w.weight"]), original)
    assert np.array_equal(engine.run()[0], expected[0])
    assert np.array_equal(stored(engine, "w.weight")[0], lying)

    part, one = np.zeros(100, np.uint8), ctypes.c_size_t * 1
    call("backend_tensor_get_n", one(engine.weights["w.weight"]), part.ctypes.data, one(7), one(100), one(0), 1)
    assert np.array_equal(part, original[7:107])


def test_a_new_weight_in_the_place_of_an_old_one_is_packed_too(bench: Bench) -> None:
    engine = bench.engine(TIMED)
    bench.check(engine, plain, 1)
    weight = engine.weights["w.weight"]
    original = host.read(weight)
    for _ in range(2):
        call("backend_buffer_init_tensor", host.buffer_of(weight), weight)
        host.write(weight, original)
        assert bench.check(engine, plain, 1) == ["cuda:0 Q8_0"]


def test_a_weight_that_is_written_keeps_its_other_rows(bench: Bench) -> None:
    engine = bench.engine(TIMED)
    bench.check(engine, plain, 1, runs=3)
    expected = engine.run()[0]
    expected[1] = 0
    row = WIDTH // 32 * 34
    host.write(engine.weights["w.weight"], np.zeros(row, np.uint8), row)
    assert_close(engine.run(), [expected])


@pytest.mark.parametrize("later", [False, True])
def test_tied_embeddings_stay_readable(bench: Bench, later: bool) -> None:
    def tied(e: Engine) -> list[int]:
        return [*plain(e), e.op("get_rows", e.weights["w.weight"], e.input("ids", 9))]

    engine = bench.engine(TIMED)
    if later:
        assert bench.check(engine, plain, 1) == ["cuda:0 Q8_0"]
    assert bench.check(engine, tied, 1) == []
    assert bench.check(engine, plain, 1) == []


def test_a_tensor_that_only_points_at_a_weight_is_not_packed(bench: Bench) -> None:
    """An RPC server makes such tensors anew for each graph."""
    engine = bench.engine(TIMED)
    placed = engine.weight("w.weight", "q8_0", WIDTH, 40)
    for _ in range(2):
        alias = host.new_tensor(host.new_context(), host.quantized_types()["q8_0"], "w.weight", (WIDTH, 40))
        host.buffer_of(alias).value = host.buffer_of(placed).value
        data, words = call("get_data", placed), (ctypes.c_size_t * 36).from_address(placed)
        (ctypes.c_size_t * 36).from_address(alias)[list(words).index(data)] = data
        engine.weights["w.weight"] = alias
        assert bench.check(engine, plain, 1) == []


def test_a_full_card_packs_through_host_memory(bench: Bench) -> None:
    def large(e: Engine) -> list[int]:
        return [layers.project(e, "w", layers.normed_input(e), 2400)]  # 0.65 of its 1 MiB

    assert bench.check(bench.engine(FULL), large, 1) == ["cuda:3 Q8_0"]


@pytest.mark.parametrize("biased", [False, True])
def test_experts_in_host_memory(bench: Bench, biased: bool) -> None:
    model = partial(layers.experts, biased=biased)
    engine = bench.engine(TIMED, home=lambda name: "CPU" if "_exps" in name else TIMED)
    for _ in range(2):
        prompt = bench.check(engine, model, 33, runs=2)
        assert prompt and all(one.startswith("cuda:0") for one in prompt) and "MUL_MAT_ID" not in bench.left_to_ggml
        assert bench.log.count("the CPU takes") == 2 * (3 if biased else 1)
        assert bench.check(engine, model, 2)[0] == "cpu Q8_0 swiglu"
    assert np.array_equal(*stored(engine, "blk.0.ffn_up_exps.weight"))


def verdicts(card: str) -> list[Path]:
    return list((Path(os.environ["QUANTJIT_CACHE_DIR"]) / "llama.cpp").glob(f"{card}-*"))


def test_experts_that_packing_would_swell_stay_as_they_are(bench: Bench) -> None:
    """Their rows are fifteen sixteenths of a tile, as gpt-oss's are. That layout races even on a timed card."""

    def model(e: Engine, kind: str) -> list[int]:
        return [layers.routed(e, "w", e.input("y", 480, 1, e.tokens), layers.router(e), 480, 16, kind)]

    assert bench.check(bench.engine(TIMED), partial(model, kind="q4_0"), 1) == []
    (verdict,) = verdicts("NVIDIA-H100-unpacked-q4_0")
    verdict.with_name(verdict.name.replace("q4_0", "q8_0")).write_text("quantjit\n")
    engine = bench.engine(TIMED)
    assert bench.check(engine, partial(model, kind="q8_0"), 2) == ["cuda:0 Q8_0"]
    lying, original = stored(engine, "blk.0.w_exps.weight")
    assert np.array_equal(lying, original)
    weight = engine.weights["blk.0.w_exps.weight"]
    room = call("backend_buffer_get_alloc_size", host.buffer_of(weight), weight, gives=ctypes.c_size_t)
    assert room == original.size + 34  # ggml's own padding of the last row to 512 weights


def test_an_untimed_card_races_once_and_obeys_the_verdict(bench: Bench) -> None:
    """ggml's CPU kernels beat emulated ones by far."""
    engine = bench.engine(UNTIMED)
    assert bench.check(engine, plain, 1) == []
    assert "ggml's kernels for q8_0 won" in bench.log
    assert len(host.launches(bench.log)) == 16  # the first heat's, captured once
    assert np.array_equal(*stored(engine, "w.weight"))
    assert bench.check(bench.engine(UNTIMED), plain, 1) == [] and not host.launches(bench.log)

    (verdict,) = verdicts("Other")
    assert verdict.read_text() == "ggml\n"
    verdict.with_name(verdict.name.replace("q8_0", "q4_0")).write_text("quantjit\n")
    assert bench.check(bench.engine(UNTIMED), partial(plain, kind="q4_0"), 1) == ["cuda:2 Q4_0"]
    assert len(host.launches(bench.log)) == 1


def test_tensor_parallelism_is_refused_by_name(bench: Bench) -> None:
    engine = bench.engine(TIMED)
    bench.check(engine, plain, 1)
    address = call("backend_reg_get_proc_address", call("backend_reg_by_name", "CUDA"), "ggml_backend_comm_init")
    ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(address)(
        (ctypes.c_void_p * 1)(engine.backends[0]), 1
    )
    assert bench.check(engine, plain, 1) == []
    assert "--split-mode tensor is not supported" in bench.log

"""The operations on tensors: results and gradients against torch's own in float64, and as operators."""

import pytest
import torch
from reference import EXPERTS, ROUNDING, TOP_K, K, N, assert_near, full_only, sample
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import quantjit.torch as qt
from quantjit.torch import _gradients, _ops

ACTIVATIONS = {
    "swiglu": lambda g, u: functional.silu(g) * u,
    "geglu": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "swiglu_clamped": lambda g, u: g.clamp(max=1) * torch.sigmoid(1.5 * g.clamp(max=1)) * (u.clamp(-1, 1) + 0.5),
}
IDS = [[[0, 3], [2, 2], [1, EXPERTS]], [[3, 0], [-1, 1], [0, 2]]]
CASES = {
    "plain": {},
    "gated": {"activation": "swiglu", "up": "Q4_K"},
    "fused": {"activation": "swiglu_clamped"},
    "mixed": {"activation": "geglu", "up": "Q8_0"},
    "experts": {"experts": True},
    "combined": {"experts": True, "per_slot": True, "combine": True},
    "gated experts": {"experts": True, "activation": "swiglu", "up": "Q4_K"},
}


def on(device, *arguments, **options):
    weight, values = sample(*arguments, **options)
    return qt.to(weight, device), torch.from_numpy(values).to(device)


def case(device, activation=None, up=None, experts=False, per_slot=False, combine=False):
    """Inputs that need gradients, and two functions of them: the operation, and its definition."""
    shape = (EXPERTS, N, K) if experts else (N, K)
    weight, values = on(device, "Q4_K", shape, scaled=True)
    up, up_values = on(device, up, shape, 1) if up else (None, None)
    ids = torch.tensor(IDS, device=device) if experts else None
    shapes = {"x": (2, 3, TOP_K, K) if per_slot else (2, 3, K), "bias": shape[:-1]}
    shapes |= {"up_bias": shape[:-1]} if up else {}
    shapes |= {"slot_weights": (2, 3, TOP_K)} if combine else {}
    inputs = {name: torch.randn(size, device=device, requires_grad=True) for name, size in shapes.items()}

    def ours(x, **others):
        if activation is None:
            return qt.linear(x, weight, ids=ids, **others)
        clamp = (1.0, 1.5, 0.5) if activation == "swiglu_clamped" else None
        return qt.gated(x, weight, up, activation=activation, clamp=clamp, ids=ids, **others)

    def defined(x, bias, up_bias=None, slot_weights=None):
        def product(matrix, bias):
            if not experts:
                return x.double() @ matrix.T + bias
            rows = x.double() if per_slot else x.double().unsqueeze(-2)
            y = (matrix[ids % EXPERTS] @ rows.unsqueeze(-1)).squeeze(-1) + bias[ids % EXPERTS]
            return y * (ids == ids % EXPERTS).unsqueeze(-1)

        y = product(values, bias)
        if activation:
            y = ACTIVATIONS[activation](*((y, product(up_values, up_bias)) if up else y.chunk(2, -1)))
        return (y * slot_weights.unsqueeze(-1)).sum(-2) if combine else y

    return inputs, ours, defined


def assert_same_with_gradients(ours, defined, inputs):
    got, wanted = ours(**inputs), defined(**inputs)
    assert_near(got, wanted)
    seed = torch.randn_like(got)
    for pair in zip(*(torch.autograd.grad(y, list(inputs.values()), seed.to(y)) for y in (got, wanted)), strict=True):
        assert_near(*pair)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        if operator.namespace == "quantjit":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, device):
    inputs, ours, defined = case(device, **CASES[name])
    assert_same_with_gradients(ours, defined, inputs)
    with torch.no_grad():
        direct = ours(**inputs)
    assert torch.equal(direct, ours(**inputs))


@pytest.mark.parametrize("name", ["plain", "gated", "combined"])
def test_gradients_of_gradients(name, device):
    inputs, ours, defined = case(device, **CASES[name])

    def gradient_of(function):
        return lambda **given: torch.autograd.grad(function(**given).square().sum(), given["x"], create_graph=True)[0]

    assert_same_with_gradients(gradient_of(ours), gradient_of(defined), inputs)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_derivatives_that_are_refused(device):
    weight, x = on(device)[0], torch.randn(3, K, device=device)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: qt.linear(x, weight), (x,), (x,))
    with pytest.raises(NotImplementedError, match="multiplier is a constant"):
        qt.linear(x, weight._replace(multiplier=torch.ones(1, device=device, requires_grad=True))).sum().backward()


def test_subclasses_that_have_no_address(device):
    (weight, values), x = on(device), torch.randn(3, K, device=device)
    bias, multiplier = (AsyncCollectiveTensor(torch.full([size], 3.0, device=device)) for size in (N, 1))
    assert_near(qt.linear(x, weight, bias), x.double() @ values.T + 3)
    weight = weight._replace(multiplier=multiplier)
    assert_near(qt.linear(x, weight), 3 * x.double() @ values.T)
    assert_near(qt.embedding(torch.tensor([5], device=device), weight), 3 * values[5:6])


def test_inputs_that_are_broadcast_negated_or_empty(device):
    (weight, values), x = on(device), torch.randn(3, K, device=device)
    bias = torch.ones(1, dtype=torch.float16, device=device).expand(N)
    for view in (x[:1].expand(5, K), torch.complex(x, x).conj().imag):
        assert_near(qt.linear(view, weight, bias), view.double() @ values.T + 1)
    nothing = x[:0].requires_grad_()
    assert torch.autograd.grad(qt.linear(nothing, weight).sum(), nothing)[0].shape == (0, K)


def test_another_default_device(device):
    x = torch.randn(3, K, device=device)
    weight, values = sample(scaled=True)
    with torch.device("meta"):
        y = qt.linear(x, qt.to(weight, device))
    assert_near(y, x.double().cpu().numpy() @ values.T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves(dtype, device):
    weight, values = on(device)
    x = torch.randn(K, 2, 3, device=device).to(dtype).requires_grad_()
    y = qt.linear(x.permute(1, 2, 0), weight)
    assert y.dtype == dtype
    assert_near(y, x.permute(1, 2, 0).double() @ values.T)
    seed = torch.randn_like(y)
    y.backward(seed)
    panel = ROUNDING[str(dtype).removeprefix("torch.")]
    assert_near(x.grad.permute(1, 2, 0), seed.double() @ values, panel)


def test_a_whole_mixture(device):
    shapes = [(EXPERTS, 2 * N, K), (EXPERTS, K, N)]
    (first, first_values), (down, down_values) = (on(device, "Q8_0", shape) for shape in shapes)
    x, shares = torch.randn(5, K, device=device), torch.rand(5, TOP_K, device=device)
    ids = torch.randint(EXPERTS, (5, TOP_K), device=device)
    hidden = ACTIVATIONS["swiglu"](*torch.einsum("tk,tsnk->tsn", x.double(), first_values[ids]).chunk(2, -1))
    wanted = torch.einsum("tsn,tskn,ts->tk", hidden, down_values[ids], shares.double())
    assert_near(qt.Experts(first, None, down)(x, ids, shares), wanted)


def test_gradients_keep_to_their_budget(device, monkeypatch):
    weight, values = on(device)
    monkeypatch.setattr(_gradients, "PANEL_BYTES", 10 * K * 4 + 100)
    panels, decode_into = [], _gradients.launcher.decode_into
    monkeypatch.setattr(_gradients.launcher, "decode_into", lambda y, *rest: [panels.append(y), decode_into(y, *rest)])
    x = torch.randn(3, K, device=device)
    assert_same_with_gradients(
        lambda x: qt.linear(x, weight), lambda x: x.double() @ values.T, {"x": x.requires_grad_()}
    )
    assert [(panel.data_ptr(), panel.shape) for panel in panels] == [(panels[0].data_ptr(), (10, K))] * 7


def test_a_plain_matmul_does_not_keep_its_input(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), lambda _: None):
        qt.linear(torch.randn(3, K, device=device, requires_grad=True), on(device)[0])
    assert saved == [torch.uint8]


def test_quantizing_an_input_that_needs_a_gradient(device):
    x = torch.randn(3, K, device=device)
    assert all(map(torch.equal, qt.quantize_mxfp8(x.clone().requires_grad_()), qt.quantize_mxfp8(x)))


def test_autocast(device):
    weight, values = on(device)
    x = torch.randn(3, K, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = qt.linear(x, weight)
        assert qt.linear(x.to("meta"), qt.to(weight, "meta")).dtype == x.dtype
    assert y.dtype == torch.bfloat16
    assert_near(y, x.double() @ values.T)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in ("gated", "combined") else full_only) for n in CASES]
)
def test_opcheck_of_matmuls(name, device):
    inputs, ours, _ = case(device, **CASES[name])
    with Recorder() as recorder:
        ours(**inputs).sum().backward()
    (matmul, arguments), (transposed, its_arguments) = recorder.calls[0], recorder.calls[-1]
    assert (matmul, transposed) == (torch.ops.quantjit.matmul.default, torch.ops.quantjit.matmul_transposed.default)
    torch.library.opcheck(matmul, arguments)
    torch.library.opcheck(transposed, its_arguments)


def test_opcheck_of_conversions(device):
    weight = on(device)[0]
    torch.library.opcheck(_ops.dequantize, (None, torch.float32, *weight))
    torch.library.opcheck(_ops.dequantize, (torch.tensor([[1, 5], [7, 0]], device=device), torch.float32, *weight))
    for tiled in (False, True):
        torch.library.opcheck(_ops.quantize_mxfp8, (torch.randn(2, 3, K, device=device), tiled))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=full_only)])
def test_compiling_whole(backend, device):
    torch.compiler.reset()  # or what another backend compiled counts as a first compilation
    inputs, ours, defined = case(device, **CASES["gated experts"])
    assert_same_with_gradients(torch.compile(ours, fullgraph=True, backend=backend), defined, inputs)

    weight, values = on(device)
    model = torch.nn.Sequential(qt.Embedding(weight), qt.Linear(weight, torch.ones(N)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 17):
            ids = torch.randint(N, (2, tokens), device=device)
            assert_near(compiled(ids), values[ids] @ values.T + 1)

    x = torch.randn(3, K, device=device)
    quantize = torch.compile(lambda x: qt.quantize_mxfp8(x), fullgraph=True, backend=backend)
    assert all(map(torch.equal, quantize(x), qt.quantize_mxfp8(x)))


def test_tracers_see_an_operator(device):
    weight, values = on(device)
    layer, traced_with, x = qt.Linear(weight), *torch.randn(2, 3, K, device=device)
    for traced in (make_fx(layer)(traced_with), torch.export.export(layer, (traced_with,)).module()):
        assert_near(traced(x), x.double() @ values.T)
    assert_near(torch.vmap(layer)(x), x.double() @ values.T)
    assert layer.to("meta")(x.to("meta")).shape == (3, N)


def test_refusals(device):
    weight = on(device)[0]
    with pytest.raises(TypeError, match="x is float64"):
        qt.linear(torch.zeros(K, dtype=torch.float64, device=device, requires_grad=True), weight)
    with pytest.raises(ValueError, match=r"x is \[3\]"):
        qt.linear(torch.zeros(3, device=device), weight)
    with pytest.raises(TypeError, match="NumPy's"):
        qt.linear(torch.zeros(K, device=device), sample()[0])
    with pytest.raises(TypeError, match="ndarray is no tensor"):
        qt.linear(torch.zeros(K).numpy(), weight)
    with pytest.raises(ValueError, match="bias is on meta"):
        qt.linear(torch.zeros(K, device=device), weight, torch.zeros(N, device="meta"))
    with pytest.raises(ValueError, match="x is on meta"):
        qt.linear(torch.zeros(K, device="meta"), weight)


def test_input_on_another_device(card):
    with pytest.raises(ValueError, match="x is on cpu, and must be on cuda:0"):
        qt.linear(torch.zeros(K), on(card)[0])


def test_the_current_stream(card):
    weight, values = on(card)
    x, wanted = torch.zeros(40, K, device=card), torch.randn(40, K, device=card)
    qt.linear(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch in any other stream would read the zeros
        y = qt.linear(x.copy_(wanted), weight)
    torch.cuda.synchronize()
    assert_near(y, wanted.double() @ values.T)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_graph_capture(name, card):
    inputs, ours, defined = case(card, **CASES[name])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(**inputs)
    for _ in range(2):
        torch.cuda.empty_cache()  # the graph's workspace must outlast this
        inputs["x"].normal_()
        graph.replay()
        assert_near(y, defined(**inputs))

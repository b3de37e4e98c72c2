"""Times `quantjit.torch.linear` beside `quantjit bench`, torch's bf16 matmul and its int4 kernel, with bf16 in and out.

As in `quantjit bench`, weights come cold from memory, and a GPU replays a graph. The last lines are the host's time
for an eager call: on a GPU with the same weight, and on the CPU with one so small that its kernel takes no time.
"""

import argparse
import csv
import functools
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import quantjit.torch as qt

COLD_BYTES = 600 << 20  # several times any cache
INT4_GROUP = 128  # weights to a scale and a zero, as torchao's default has

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
parser.add_argument("--format", default="Q4_K")
parser.add_argument("--shape", default="4096x12288", help="KxN")
parser.add_argument("--tokens", default="1,8,16")
parser.add_argument("--command", default="quantjit", help="the quantjit command")
arguments = parser.parse_args()
device = torch.empty(0, device=arguments.device).device
on_gpu = device.type == "cuda"
k, n = map(int, arguments.shape.split("x"))
if on_gpu:
    torch.cuda.set_device(device)
torch.set_grad_enabled(False)

Layer = Callable[[Tensor], Tensor]


def microseconds(work: Callable[[], object], calls: int, *, wait: bool = True) -> float:
    times = []
    for _ in range(21):
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if on_gpu and wait:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / calls * 1e6


def each_layer(layers: Sequence[Layer], x: Tensor) -> float:
    def run() -> list[Tensor]:
        return [layer(x) for layer in layers]

    run()
    if not on_gpu:
        return microseconds(run, 1) / len(layers)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return microseconds(graph.replay, 50) / len(layers)


def quantized_layer() -> Layer:
    return functools.partial(qt.linear, weight=qt.to(sample._replace(data=sample.data.copy()), device))


def bf16_layer() -> Layer:
    return functools.partial(torch.nn.functional.linear, weight=values.clone())


def int4_layer() -> Layer:
    scales = torch.rand(k // INT4_GROUP, n, 2, dtype=torch.bfloat16, device=device)
    if on_gpu:
        codes = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device), 8)
        return lambda x: torch._weight_int4pack_mm(x, codes, INT4_GROUP, scales)
    codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, INT4_GROUP, scales)


sample = qt.Weight.sample(arguments.format, (n, k))
values = qt.dequantize(qt.to(sample, device), dtype=torch.bfloat16)
makers = {quantized_layer: sample.data.nbytes, bf16_layer: values.nbytes, int4_layer: n * k // 2}
contenders = [[make() for _ in range(COLD_BYTES // size + 1)] for make, size in makers.items()]

options = {"device": device, "format": arguments.format, "shape": arguments.shape, "tokens": arguments.tokens}
command = [
    arguments.command,
    "bench",
    "--csv",
    "--types=bf16",
    *(f"--{name}={value}" for name, value in options.items()),
]
rows = csv.DictReader(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines())

print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, {arguments.format} {k}x{n}")
print("tokens        us   speed over: quantjit bench    bf16    int4")
for row in rows:
    x = torch.randn(int(row["tokens"]), k, dtype=torch.bfloat16, device=device)
    ours, bf16, int4 = (each_layer(layers, x) for layers in contenders)
    print(f"{len(x):6} {ours:9.1f} {float(row['us']) / ours:28.2f} {bf16 / ours:7.2f} {int4 / ours:7.2f}")

module = qt.Linear(sample if on_gpu else qt.Weight.sample(arguments.format, (1, 256))).to(device)
weight, x = module.quantized, torch.randn(1, module.in_features, dtype=torch.bfloat16, device=device)
plain = qt.dequantize(weight, dtype=torch.bfloat16)
eager: dict[str, Callable[[], Tensor]] = {
    "quantjit.torch.linear": lambda: qt.linear(x, weight),
    "quantjit.torch.Linear": lambda: module(x),
    "torch.nn.functional.linear": lambda: torch.nn.functional.linear(x, plain),
}
for name, call in eager.items():
    # So few calls never fill a GPU's queue, which would make the host wait.
    print(f"{microseconds(call, 100, wait=False):6.1f} us of the host for an eager {name}")

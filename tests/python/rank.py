"""One of two processes that share a feed-forward block unevenly, and an output layer."""

import sys

import pytest
import torch
import torch.distributed as dist
from reference import INT8, assert_near, sample

import quantjit.torch as qt

rank, meeting_file, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
torch.set_num_threads(1)
torch.manual_seed(1)
dist.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=2)

shapes = {"up": ("Q8_0", (768, 64)), "down": ("Q4_K", (64, 768)), "head": ("Q8_0", (64, 64))}
layers, defined = {}, {}
for name, (format, shape) in shapes.items():
    (weight, values), bias = sample(format, shape), torch.randn(shape[0], device=device)
    layers[name] = qt.Linear(weight, bias).to(device)
    defined[name] = torch.from_numpy(values).to(device), bias.double()

up = qt.ColumnParallelLinear(layers["up"], multiple=256)
down = qt.RowParallelLinear(layers["down"])
head = qt.ColumnParallelLinear(layers["head"], gather=True)
assert (up.start, up.stop) == (down.start, down.stop) == [(0, 256), (256, 768)][rank]
assert qt.unpack(down.shard.quantized).data.untyped_storage().nbytes() == 64 * 144 * (rank + 1)
with pytest.raises(ValueError, match="cannot be shared among 2 ranks"):
    qt.RowParallelLinear(layers["down"], multiple=768)
with pytest.raises(ValueError, match="splits Q4_K's blocks"):
    qt.RowParallelLinear(layers["down"], multiple=128)

dist.barrier()  # both now want the head's kernel, from an empty cache
head(torch.zeros(64, device=device))

linear = torch.nn.functional.linear
x, seed = torch.randn(2, 5, 64, device=device, requires_grad=True), torch.randn(2, 5, 64, device=device)
got = head(down(up(x).tanh()))
wanted = linear(linear(linear(x.double(), *defined["up"]).tanh(), *defined["down"]), *defined["head"])
assert_near(got, wanted, 3 * INT8)
assert_near(*(torch.autograd.grad(y, x, seed.to(y))[0] for y in (got, wanted)), 3 * INT8)
with torch.autocast(device, torch.bfloat16):
    assert down(torch.zeros(down.stop - down.start, device=device)).dtype == torch.bfloat16
dist.destroy_process_group()

"""Tensor parallelism on `torch.distributed`. As in Megatron, "column" and "row" are those of the weight's transpose."""

from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantjit.torch import functional
from quantjit.torch.modules import Linear
from quantjit.weight import format_named

Group: TypeAlias = Any  # a dist.ProcessGroup, or None for the default one
Context: TypeAlias = Any


def _share(length: int, multiple: int, group: Group) -> tuple[int, int]:
    """This rank's range. Ranks differ by one `multiple` at most."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if multiple < 1 or length % multiple or length // multiple < ranks:
        raise ValueError(f"{length} features cannot be shared among {ranks} ranks in multiples of {multiple}")
    units = length // multiple
    return units * rank // ranks * multiple, units * (rank + 1) // ranks * multiple


def _summed(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    """From each rank's term to a value that all ranks have."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, group: Group) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Spread(torch.autograd.Function):
    """From a value that all ranks have to each one's own use of it."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


class ColumnParallelLinear(nn.Module):
    """This rank's output features of `linear`, in whole `multiple`s: a head's size, or the next weight's block.

    All ranks pass the same input. Each gets its own features, or with `gather` all of them.
    """

    def __init__(self, linear: Linear, group: Group = None, *, multiple: int = 1, gather: bool = False) -> None:
        super().__init__()
        self.group, self.gather, self.features = group, gather, linear.out_features
        self.start, self.stop = _share(linear.out_features, multiple, group)
        bias = None if linear.bias is None else linear.bias[self.start : self.stop]
        self.shard = Linear(functional.narrow(linear.quantized, -2, self.start, self.stop), bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shard(_Spread.apply(x, self.group) if x.requires_grad else x)
        if self.gather:  # as a sum, since shares may be unequal
            y = _Sum.apply(nn.functional.pad(y, (self.start, self.features - self.stop)), self.group)
        return y


class RowParallelLinear(nn.Module):
    """This rank's input features of `linear`, in whole `multiple`s, which are the format's blocks by default.

    Each rank passes its own features, and all get the whole result, which is summed in float32.
    """

    def __init__(self, linear: Linear, group: Group = None, *, multiple: int | None = None) -> None:
        super().__init__()
        self.group, block = group, format_named(linear.format).block_weights
        if multiple is not None and multiple % block:
            raise ValueError(f"multiple is {multiple}, which splits {linear.format}'s blocks of {block} weights")
        self.start, self.stop = _share(linear.in_features, multiple or block, group)
        self.shard = Linear(functional.narrow(linear.quantized, -1, self.start, self.stop), linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Sum.apply(functional.linear(x, self.shard.quantized, dtype=torch.float32), self.group)
        return (y if self.shard.bias is None else y + self.shard.bias).to(functional.result_type(x))

"""Gathers a sharded DTensor in FP8. Dynamo leaves these functions to AOTAutograd."""

from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from fp8comm import _groups
from fp8comm._arguments import check_plain
from fp8comm._compat import torchao
from fp8comm._compat.dtensor import local_of
from fp8comm._compat.process_groups import group_named
from fp8comm._ops.all_gather import all_gather
from fp8comm._ops.library import define
from fp8comm._recipe import Recipe, code_dtype, native, recipe_named
from fp8comm._scaled_tensor import wrap


def _allocate(
    x: torch.Tensor, recipe: str, shape: list[int], *_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    codes = x.new_empty(shape, dtype=code_dtype(recipe_named(recipe)))
    return codes, x.new_empty((), dtype=torch.float32)


def _gather_for_torchao(
    x: torch.Tensor, recipe: str, shape: list[int], dim: int, group: str
) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scale = _allocate(x, recipe, shape)
    if codes.numel() == 0:
        return codes, scale.fill_(1)
    ranks = group_named(group)
    whole, sizes = (
        (codes, scale, native(recipe_named(recipe))),
        _chunk_sizes(shape[dim], ranks.size()),
    )
    _groups.communicator(ranks).all_gather_codes(whole, x.contiguous(), dim, sizes or [])
    return codes, scale


def _count(x: torch.Tensor, reason: str, group: str) -> None:
    _groups.communicator(group_named(group)).count_fallbacks(reason, 1)


_GATHER_FOR_TORCHAO = define(
    "all_gather_for_torchao(Tensor x, str recipe, SymInt[] shape, int dim, str group) "
    "-> (Tensor, Tensor)",
    _gather_for_torchao,
    _allocate,
    ordered=True,
)
_COUNT = define(
    "count_fallback(Tensor x, str reason, str group) -> ()", _count, lambda *_: None, ordered=True
)


def _chunk_sizes(length: int, ranks: int) -> list[int] | None:
    if length % ranks == 0:
        return None
    step = (length + ranks - 1) // ranks
    ends: list[Any] = [torch.sym_min(rank * step, length) for rank in range(ranks + 1)]
    return [ends[rank + 1] - ends[rank] for rank in range(ranks)]


def _local(x: DTensor) -> torch.Tensor:
    local = x.to_local()
    # A parallel layer leaves its output in flight, as an AsyncCollectiveTensor.
    return local.wait() if hasattr(local, "wait") else local


def _like(x: DTensor, local: torch.Tensor, placements: Any) -> DTensor:  # noqa: ANN401
    return DTensor.from_local(local, x.device_mesh, placements, run_check=False)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, name: str, mm_config: object) -> DTensor:  # noqa: ANN401
        (placement,) = ctx.placements = x.placements
        assert isinstance(placement, Shard)
        local, dim, group = _local(x), placement.dim, x.device_mesh.get_group()
        check_plain("PrepareFp8Input: the input's shard", local)
        if mm_config is None:
            sizes = _chunk_sizes(x.shape[dim], group.size())
            whole = all_gather(local, recipe_named(name), dim=dim, sizes=sizes, group=group)
        else:
            codes, scale = _GATHER_FOR_TORCHAO(local, name, list(x.shape), dim, group.group_name)
            whole = torchao.operand(codes, scale, x.dtype, mm_config, "INPUT")
        return _like(x, whole, [Replicate()])

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None]:  # noqa: ANN401
        # Autograd has added up the consumers' partial sums, so this is one reduce-scatter.
        return grad.redistribute(placements=ctx.placements), None, None


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        parts = torchao.parts_of(_local(x) if isinstance(x, DTensor) else x)
        assert parts is not None
        codes, scale = parts
        values = wrap(codes, scale.reciprocal(), Recipe("tensor", codes.dtype)).dequantize(x.dtype)
        return _like(x, values, x.placements) if isinstance(x, DTensor) else values

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        return grad


def gather(x: DTensor, recipe: str, mm_config: object) -> DTensor:
    """Decoded, or with a Float8Linear's `mm_config` as its operand. `recipe` is a name_of()."""
    whole: DTensor = _Gather.apply(x, recipe, mm_config)
    return whole


def gather_exactly(x: DTensor) -> DTensor:
    # PyTorch's own gather of uneven shards is not contiguous, which its linears refuse.
    whole = x.redistribute(placements=[Replicate()])
    return cast(DTensor, whole.clone(memory_format=torch.contiguous_format))


def decoded(x: torch.Tensor) -> torch.Tensor:
    """`x` itself, unless it is a Float8Linear's operand."""
    parts = torchao.parts_of(local_of(x))
    return x if parts is None else _Decode.apply(x)


torch.compiler.allow_in_graph([gather, decoded])


def count_fallback(x: DTensor, reason: str) -> None:
    _COUNT(x.to_local().detach(), reason, x.device_mesh.get_group().group_name)

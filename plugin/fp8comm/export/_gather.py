"""Makes a batch of tensors whole, with one gather for each process group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._ops.outputs import empty
from fp8comm._ops.quantize import quantize
from fp8comm._recipe import Recipe, code_dtype, native
from fp8comm._routing import Payload
from fp8comm.export._shard import Shard
from fp8comm.export._tiles import grid_of, quantizing_join


@dataclass
class Item:
    """A tensor on its way from a shard to the whole."""

    name: str
    shard: Shard
    # Why it stays wide, or "".
    reason: str
    values: torch.Tensor
    scales: torch.Tensor | None = None


def _by_group(items: Sequence[Item], turn: int) -> Iterator[tuple[dist.ProcessGroup, list[Item]]]:
    found: dict[dist.ProcessGroup, list[Item]] = defaultdict(list)
    for item in items:
        if turn < len(item.shard.joins):
            found[item.shard.joins[turn].group].append(item)
    yield from found.items()


def _join(group: dist.ProcessGroup, items: Sequence[Item], turn: int, recipe: Recipe) -> None:
    """Runs the gather of FSDP2's weights, which is why the codes are those of training."""
    parameters, shards, outputs, scales = [], [], [], {}

    def add(name: str, shard: torch.Tensor, payload: Payload) -> torch.Tensor:
        parameters.append(payload.native(name))
        shards.append(shard)
        dtype = code_dtype(recipe) if payload.keep_fp8 else payload.dtype
        outputs.append(empty(shard, payload.shape, dtype))
        return outputs[-1]

    for item in items:
        join, dtype = item.shard.joins[turn], item.values.dtype
        reason, quantizes = item.reason, False
        if not reason:
            first = quantizing_join(item.shard)
            quantizes = turn == first
            reason = "" if quantizes else "cut_tiles" if turn < first else "already_fp8"
        if quantizes:
            item.scales = empty(item.values, grid_of(join.shape), torch.float32)
            scales[len(outputs)] = item.scales
        elif item.scales is not None:
            grid = Payload(
                tuple(grid_of(join.shape)), join.dim, torch.float32, torch.float32, reason
            )
            item.scales = add(f"the scales of {item.name}", item.scales, grid)
        payload = Payload(join.shape, join.dim, dtype, dtype, reason, keep_fp8=quantizes)
        item.values = add(item.name, item.values, payload)
    gather = _C.WeightGather(
        _groups.communicator(group), outputs[0].device, "export", parameters, native(recipe), None
    )
    gather.finish(gather.start(shards, None, outputs, scales), outputs, scales)


def make_whole(items: Sequence[Item], recipe: Recipe) -> None:
    """Collective. Each item then has its whole values, or its whole codes and scales."""
    for item in items:
        if not item.reason and not item.shard.joins:
            scaled = quantize(item.values, recipe)
            item.values, item.scales = scaled.data, scaled.scale
    for turn in range(max(len(item.shard.joins) for item in items)):
        for group, members in _by_group(items, turn):
            _join(group, members, turn, recipe)

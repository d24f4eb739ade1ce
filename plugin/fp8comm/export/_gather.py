"""Makes a batch of tensors whole, with one gather and one small maximum for each process group."""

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
from fp8comm.export._tiles import partial_scales, quantizing_join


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


def _share_scales(group: dist.ProcessGroup, items: Sequence[Item]) -> None:
    tables = [item.scales.view(torch.int32) for item in items if item.scales is not None]
    if tables:
        flat = torch.cat([table.flatten() for table in tables])
        _groups.communicator(group).all_reduce_max(flat)
        for table, shared in zip(tables, flat.split([t.numel() for t in tables]), strict=True):
            table.copy_(shared.view_as(table))


def _join(group: dist.ProcessGroup, items: Sequence[Item], turn: int, recipe: Recipe) -> None:
    """Runs the gather of FSDP2's weights, which is why the codes are those of training."""
    parameters, outputs = [], []
    for item in items:
        join, dtype = item.shard.joins[turn], item.values.dtype
        reason, quantizes = item.reason, False
        if not reason:
            first = quantizing_join(item.shard)
            quantizes = turn == first
            reason = "" if quantizes else "cut_tiles" if turn < first else "already_fp8"
        payload = Payload(join.shape, join.dim, dtype, dtype, reason, keep_fp8=quantizes)
        parameters.append(payload.native(item.name))
        outputs.append(empty(item.values, join.shape, code_dtype(recipe) if quantizes else dtype))
    gather = _C.WeightGather(
        _groups.communicator(group), outputs[0].device, "export", parameters, native(recipe), None
    )
    gather.finish(gather.start([item.values for item in items], None, outputs), outputs)
    for item, output in zip(items, outputs, strict=True):
        item.values = output


def make_whole(items: Sequence[Item], recipe: Recipe) -> None:
    """Collective. Each item then has its whole values, or its whole codes and scales."""
    for item in items:
        if item.reason:
            continue
        if item.shard.joins:
            # The gather gives out no scales of tiles, so they are found beside it.
            item.scales = partial_scales(item.shard, item.values, recipe).view(torch.float32)
        else:
            scaled = quantize(item.values, recipe)
            item.values, item.scales = scaled.data, scaled.scale
    for turn in range(max(len(item.shard.joins) for item in items)):
        for group, members in _by_group(items, turn):
            _share_scales(group, members)
            _join(group, members, turn, recipe)

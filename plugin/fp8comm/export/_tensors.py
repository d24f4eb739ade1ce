from collections.abc import Iterable, Iterator

import torch
from torch import nn

from fp8comm._recipe import Recipe, code_dtype
from fp8comm.export._conversions import Conversion
from fp8comm.export._gather import Item, make_whole
from fp8comm.export._layout import SCALES
from fp8comm.export._plan import Plan, make_plan

Named = tuple[str, torch.Tensor]

# The whole tensors of a batch take at most so many bytes, unless those of one conversion do.
BATCH_BYTES = 256 << 20


def batches_of(plan: Plan) -> list[list[Conversion]]:
    def size_of(name: str) -> int:
        tensor = plan.state[name].tensor
        return tensor.numel() * (tensor.dtype.itemsize if plan.reasons[name] else 1)

    batches: list[list[Conversion]] = []
    room = 0
    for conversion in plan.layout.conversions:
        size = sum(map(size_of, conversion.sources))
        if size > room or not batches:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(conversion)
        room -= size
    return batches


def gather(plan: Plan, batch: list[Conversion]) -> dict[str, Item]:
    """Collective."""
    shards = {name: plan.state[name].shard for conversion in batch for name in conversion.sources}
    items = {
        name: Item(name, shard, plan.reasons[name], shard.on_device())
        for name, shard in shards.items()
    }
    make_whole(list(items.values()), plan.recipe)
    return items


def converted(plan: Plan, batch: list[Conversion], whole: dict[str, Item]) -> Iterator[Named]:
    """The checkpoint's tensors. It empties `whole` as it goes, to free them early."""
    for conversion in batch:
        items = [whole.pop(name) for name in conversion.sources]
        scales = {item.name: item.scales for item in items if item.scales is not None}
        if not scales:
            yield from conversion.apply({item.name: item.values for item in items}).items()
            continue
        # Not every operator takes FP8.
        codes = conversion.apply({item.name: item.values.view(torch.uint8) for item in items})
        for name, grid in conversion.apply(scales).items():
            yield name, codes.pop(name).view(code_dtype(plan.recipe))
            yield name + SCALES, grid


def tensors(
    model: nn.Module, recipe: Recipe | str = "tile", *, exempt: Iterable[str] = ()
) -> Iterator[Named]:
    """Yields (name, tensor) for the whole of a model's state, as an FP8 checkpoint holds it.

    The weight of a linear or an expert comes as e4m3 codes, followed by its fp32 scales under
    the same name and "_scale_inv". All else comes as it is, and may share the model's memory.
    If the model is sharded, every rank must run the iterator to its end, and gets every tensor.

    A weight that is `small` in training stays wide unless a linear beside it is in FP8, since
    engines fuse those. A router is a weight with one output for each expert beside it. Tiles must
    be whole both in the model and in the checkpoint. A weight also stays wide if transformers has
    no FP8 module for it or would not find its scales, or if it is joined or listed with a wide one,
    as the matrices of a layer's experts are.

    A weight crosses a second dimension of the mesh as codes, which stats() counts as `already_fp8`.
    If that dimension cuts its tiles, it crosses the first one wide, as `cut_tiles`.

    recipe: "tile", or Recipe("tile", pow2=True) for scales that are powers of two.
    exempt: fnmatchcase patterns for the names, within `model`, of weights to keep wide.
    """
    plan = make_plan("export.tensors", model, recipe, exempt)
    return (
        named for batch in batches_of(plan) for named in converted(plan, batch, gather(plan, batch))
    )

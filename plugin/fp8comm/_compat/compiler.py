"""Makes AOTAutograd and Inductor keep each call of an ordered operator, once and in its place."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy

Operator = Callable[..., Any]

_ORDERED: set[Operator] = set()
_INDUCTOR_KEEPS_ORDER = torch.__version__ >= "2.16"


def _forbid_recomputation() -> None:
    """PyTorch recomputes ordered operators for a memory budget, and up to 2.14 in a checkpoint.

    A tag on the traced call would not last: from 2.12, a checkpoint writes its own over it.
    """
    # A compilation that has a backward has imported it.
    partitioners: Any = sys.modules.get("torch._functorch.partitioners")
    if partitioners is None:
        return
    save_untagged = partitioners.force_save_effectful_ops
    if save_untagged.__module__ == __name__:
        return

    def save_ours_too(joint: torch.fx.GraphModule) -> None:
        for node in filter(partitioners.is_with_effects, joint.graph.nodes):
            if getattr(node.args[1], "namespace", None) == "fp8comm":
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        save_untagged(joint)

    partitioners.force_save_effectful_ops = save_ours_too


def _forbid_reordering(operator: Operator) -> None:
    """Inductor 2.11 files the order under names that its scheduler never looks up.

    It then sorts the calls to save memory, and ranks whose shapes differ sort them differently.
    """
    # It takes seconds to import, and a compilation that will use it has done so.
    lowering = sys.modules.get("torch._inductor.lowering")
    if _INDUCTOR_KEEPS_ORDER or lowering is None or operator in lowering.lowerings:
        return
    fall_back = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*arguments: object) -> object:
        graph = lowering.V.graph
        previous, start = graph.effectful_ops.get(EffectType.ORDERED), len(graph.operations)
        result = fall_back(*arguments)
        if previous is not None:
            for step in graph.operations[start:]:
                graph.additional_buffer_deps[step.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[operator] = lower


def _order_among_collectives() -> None:
    """Inductor keeps PyTorch's collectives in order, and ours, but not against each other."""
    if "torch._inductor.lowering" not in sys.modules:
        return
    comms: Any = importlib.import_module("torch._inductor.comms")
    if comms.decide_global_ordering_of_comms.__module__ == __name__:
        return
    chain_theirs, is_theirs = comms.decide_global_ordering_of_comms, comms.contains_collective

    def is_either(step: Any) -> bool:  # noqa: ANN401
        return is_theirs(step) or getattr(step.node, "op_overload", None) in _ORDERED

    def chain_both(*arguments: object) -> object:
        # Other passes take whatever this function accepts for one of NCCL's calls.
        comms.contains_collective = is_either
        try:
            return chain_theirs(*arguments)
        finally:
            comms.contains_collective = is_theirs

    comms.decide_global_ordering_of_comms = chain_both


def mark_ordered(library: torch.library.Library, name: str, operator: Operator) -> None:
    _ORDERED.add(operator)
    library._register_effectful_op(f"fp8comm::{name}", EffectType.ORDERED)


def patch_passes(operator: Operator) -> None:
    """Call it whenever an ordered operator is traced, since only then is the compiler loaded."""
    _forbid_recomputation()
    _forbid_reordering(operator)
    _order_among_collectives()

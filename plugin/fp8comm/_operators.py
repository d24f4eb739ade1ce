"""What the torch.library operators share. All use of PyTorch's private names for them is here.

A public function checks its arguments in code that Dynamo can trace. Then it calls its operator
if a tracer or autograd must see the call, and otherwise the extension, which takes less time.
Operators take a recipe and a group by name. They are told their result's shape, since a compiler's
cache knows a graph by its arguments, and one name may stand for groups of any size.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import _resolve_process_group
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointPolicy

Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("fp8comm", "DEF")
_ORDERED: set[Operator] = set()
_INDUCTOR_KEEPS_ORDER = torch.__version__ >= "2.16"


def is_traced() -> bool:
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0


def is_stand_in(tensor: torch.Tensor) -> bool:
    """Whether a tracer has put it in the place of a plain tensor."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor)) and is_traced()


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def current_backward() -> int | None:
    """A number for the backward pass that this thread is running, if it is."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def group_named(name: Any) -> dist.ProcessGroup:  # noqa: ANN401
    return _resolve_process_group(name)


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


def define(schema: str, kernel: Operator, fake: Operator, *, ordered: bool = False) -> Operator:
    """ordered: compilers keep each call, in its place among all such. It may write no input."""
    # Not custom_op, whose first call imports Dynamo, which takes seconds.
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    operator: Operator = getattr(torch.ops.fp8comm, name).default

    def pin_and_fake(*arguments: object) -> object:
        _forbid_recomputation()
        _forbid_reordering(operator)
        _order_among_collectives()
        return fake(*arguments)

    if ordered:
        _ORDERED.add(operator)
        _LIBRARY._register_effectful_op(f"fp8comm::{name}", EffectType.ORDERED)
    torch.library.register_fake(f"fp8comm::{name}", pin_and_fake if ordered else fake, lib=_LIBRARY)
    return operator


def differentiate(operator: Any, gradient: Operator) -> None:  # noqa: ANN401
    """For an operator of which only the first argument, x, has a gradient.

    `gradient` takes that of the result, x's shape and dtype, and the other arguments.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:  # noqa: ANN401
        x, *ctx.others = inputs
        ctx.shape, ctx.dtype = list(x.shape), x.dtype

    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        return gradient(incoming, ctx.shape, ctx.dtype, *ctx.others), *[None] * len(ctx.others)

    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_LIBRARY)

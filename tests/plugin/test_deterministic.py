"""What the plugin allocates, seen from PyTorch's dispatcher before anything has written to it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8comm
from samples import BYTE_FLOATS, assert_same, deterministic, every_byte, pattern, shard


class Unwritten(TorchDispatchMode):
    """Copies each new tensor, and the buffer of each gather before the gather starts."""

    def __init__(self):
        super().__init__()
        self.outputs, self.wires = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fp8comm":
            # A mode is off within an operator, which is where the memory is allocated.
            with self:
                return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if function is torch.ops.c10d._allgather_base_.default:
            self.wires.append(args[0].clone())
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.new_empty.default:
            self.outputs.append(result.to("cpu", copy=True))
        return result


def is_filled(tensor):
    return bool((tensor == 0xFF if tensor.dtype == torch.uint8 else tensor.float().isnan()).all())


@pytest.mark.ranks(2)
def test_workspace_follows_the_flags_at_each_call(group, device):
    whole = pattern(8, 256)
    x, outcomes = shard(whole, group, device), []
    # The second call of a pair gets the workspace that the first has written to.
    for enabled, fill in ((False, True), (True, True), (True, False), (True, True)):
        with deterministic(enabled, fill):
            fp8comm.all_gather(x, group=group)
            with Unwritten() as seen:
                result = fp8comm.all_gather(x, group=group)
        outcomes.append((result, *seen.wires))
    for result, _ in outcomes:
        assert_same(result, whole)
    filled = [is_filled(wire.chunk(2)[1 - group.rank()]) for _, wire in outcomes]
    assert filled == [False, True, False, True]


@pytest.mark.parametrize("scaling", ["block", "mx"])
def test_the_outputs_of_casts_start_filled(device, scaling):
    x = pattern(4, 64).to(device)
    with deterministic(True), Unwritten() as seen:
        result = fp8comm.quantize(x, scaling).dequantize()
    assert list(map(is_filled, seen.outputs)) == [True] * 3
    assert_same(result, x)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", BYTE_FLOATS, ids=str)
def test_outputs_of_every_format_start_filled(group, device, dtype):
    x = every_byte().to(device)
    with deterministic(True), Unwritten() as seen:
        results = [
            move(x.view(dtype), group=group) for move in (fp8comm.all_gather, fp8comm.all_to_all)
        ]
    assert list(map(is_filled, seen.outputs)) == [True] * 2
    for result in results:
        assert_same(result.view(torch.uint8), x)

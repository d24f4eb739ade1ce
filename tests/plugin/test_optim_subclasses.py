"""AdamW on parameters of a wrapper subclass."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fp8comm.optim import AdamW
from optim_reference import assert_same_state
from samples import assert_same, noise


class Halved(torch.Tensor):
    """Holds half of each value, so that a step on its memory would be wrong."""

    def __new__(cls, values):
        return cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )

    def __init__(self, values):
        self.half_values = values / 2

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            other = cls(args[0].half_values)
            other.half_values = args[0].half_values
            return other
        plain, options = tree_map_only(cls, lambda x: x.half_values * 2, (args, kwargs or {}))
        result = func(*plain, **options)
        if func is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].half_values.copy_(result / 2)
            return args[0]
        return result


class Sealed(Halved):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            raise NotImplementedError(func)
        return super().__torch_dispatch__(func, types, args, kwargs)


class Pair(Halved):
    def __tensor_flatten__(self):
        return ["half_values", "half_values"], None


@pytest.mark.parametrize("gradient_kind", [torch.clone, Halved], ids=["plain", "wrapped"])
def test_it_steps_as_a_plain_parameter(device, gradient_kind):
    values = noise(5, 50, dtype=torch.float32).to(device)
    wrapped, plain = nn.Parameter(Halved(values)), nn.Parameter(values)
    optimizers = AdamW([wrapped]), AdamW([plain])
    for step in range(3):
        plain.grad = noise(5, 50, dtype=torch.float32, seed=step + 1).to(device)
        wrapped.grad = gradient_kind(plain.grad)
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    assert_same(wrapped.half_values * 2, plain.detach())
    assert_same_state(*(optimizer.state_dict() for optimizer in optimizers))


@pytest.mark.parametrize(("kind", "cause"), [(Sealed, "copy_"), (Pair, "several tensors")])
def test_one_that_cannot_step_is_refused_at_once_unless_it_is_frozen(kind, cause):
    weight = nn.Parameter(kind(torch.ones(2, 2)), requires_grad=False)
    optimizer = AdamW([weight])
    with pytest.raises(TypeError, match=f"AdamW: .* is a {kind.__name__}.*{cause}"):
        optimizer.add_param_group({"params": nn.Parameter(kind(torch.ones(2, 2)))})
    assert len(optimizer.param_groups) == 1

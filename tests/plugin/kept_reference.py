"""The tile-wise linear layer from the oracle's casts, and small sharded models to compare."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8comm
import oracle
from fsdp_models import initialized, line
from fsdp_pair import BF16


def require_blockwise(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a GPU with blockwise FP8")


def _rounded(matrix, scaling):
    codes, scales = oracle.quantize(matrix.detach().contiguous(), scaling)
    return oracle.dequantize(codes, scales, scaling, torch.float32).double()


def three_products(x, weight, gradient):
    """The output, the input's gradient and the weight's, in fp64."""
    rows, incoming, tiles = x.flatten(0, -2), gradient.flatten(0, -2), _rounded(weight, "tile")
    return (
        (_rounded(rows, "block") @ tiles.t()).view(gradient.shape),
        (_rounded(incoming, "block") @ tiles).view(x.shape),
        _rounded(incoming.t(), "block") @ _rounded(rows.t(), "block").t(),
    )


def error(actual, expected):
    actual, expected = (t.detach().cpu().double() for t in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def assert_near(actual, expected):
    """Within a few roundings to bf16. One operand that is not rounded to FP8 gives over 0.02."""
    assert error(actual, expected) < 0.005


class Gated(nn.Module):
    """Two of its linears share their input."""

    def __init__(self, width=128, inner=256, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down = nn.Linear(inner, width, bias)

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


def kept(model, group, device, policy=BF16, keep_fp8=True, **settings):
    """One unit, which gathers again for backward and leaves its gradients to PyTorch."""
    model = initialized(model).to(device)
    fully_shard(model, mesh=line(group, device), mp_policy=policy, reshard_after_forward=True)
    fp8comm.fsdp.enable(model, grads=None, keep_fp8=keep_fp8, **settings)
    return model


def step(model, x, gradient, call=None):
    """The output, the input's gradient and those of the trained parameters."""
    x = x.detach().clone().requires_grad_()
    model.zero_grad()
    output = (call or model)(x)
    output.backward(gradient)
    trained = [p.grad.full_tensor() for p in model.parameters() if p.requires_grad]
    return [output.detach(), x.grad, *trained]

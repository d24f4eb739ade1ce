"""Short runs of an optimizer on plain parameters."""

import torch
from torch import nn

from optim_reference import Twin, assert_same_state
from samples import assert_same, noise

SHAPES = [(3, 50), (130,), (), (0, 4), (2, 3, 43), (1, 1), (65, 129)]


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    return [
        nn.Parameter(noise(*shape, dtype=dtype, seed=seed).to(device))
        for seed, shape in enumerate(shapes)
    ]


def of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def fill(optimizer, step):
    for index, p in enumerate(of(optimizer)):
        p.grad = noise(*p.shape, dtype=p.dtype, seed=100 * (step + 1) + index).to(p.device)


def train(optimizer, steps, stepper=None):
    for step in steps:
        fill(optimizer, step)
        (stepper or optimizer).step()
    return optimizer


def follow(optimizer, steps=3):
    twin = Twin(optimizer)
    train(optimizer, range(steps), twin)
    twin.check()
    return twin


def assert_same_run(actual, expected):
    assert_same_state(actual.state_dict(), expected.state_dict())
    for ours, theirs in zip(of(actual), of(expected), strict=True):
        assert_same(ours.detach(), theirs.detach())

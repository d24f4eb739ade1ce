"""AdamW as the contract has it, in plain PyTorch on the CPU."""

import math

import torch

import oracle
from fsdp_reference import local
from samples import assert_same


def shortened(moment, step, mantissa):
    """Rounded stochastically to so many bits after the point, by AdamW's draws."""
    draw = torch.arange(moment.numel()).view(moment.shape) + step * 0x9E3779B9 & 0xFFFFFFFF
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        draw = (draw ^ draw >> shift) * factor & 0xFFFFFFFF
    chance = (draw >> 9 + mantissa).double() / 2 ** (23 - mantissa)
    unit = 2.0 ** (moment.frexp().exponent.clamp(min=-125).double() - 1 - mantissa)
    return (((moment.abs() / unit + chance).floor() * unit).copysign(moment)).float()


def _stored_block(moment, square, outdated):
    """A block that its codes cannot hold exactly is first divided by about the second's root."""

    def kept(unit, outdated):
        codes, scale = oracle.quantize(moment / unit, "block", pow2=True)

        def decoded(codes):
            return oracle.dequantize(codes, scale, "block", torch.float32) * unit

        stuck = decoded(codes) == outdated
        return decoded((codes.view(torch.uint8) - stuck.byte()).view(codes.dtype))

    root = (2.0 ** (square.double().clamp(min=2.0**-127).log2() / 2).floor()).float()
    is_relative = not kept(1, math.nan).equal(moment) and (moment.abs() <= 1024 * root).all()
    return kept(root if is_relative else 1, outdated)


def stored(moment, square, is_vector, outdated=math.nan):
    """What is left of a shard's first moment once it has been stored and saved.

    An element that would round to its `outdated` value takes the next code towards zero.
    """
    if is_vector or moment.numel() == 0:
        rounded = moment.bfloat16()
        lowered = (rounded.view(torch.int16) - (rounded == outdated).short()).view(torch.bfloat16)
        return lowered.float() if is_vector else lowered
    parts = moment.float(), square, torch.as_tensor(outdated).expand(moment.shape)
    blocks = zip(*(x.flatten().split(128) for x in parts), strict=True)
    return torch.cat([_stored_block(*block) for block in blocks]).view(moment.shape).bfloat16()


def _f32(number):
    return torch.tensor(float(number), dtype=torch.float32)


def _root(x):
    # PyTorch's fp32 root is not always correctly rounded.
    return x.double().sqrt().float()


class Twin:
    """Follows an optimizer's shards, from before its first step."""

    def __init__(self, optimizer):
        self.optimizer, self.values, self.state = optimizer, {}, {}

    def step(self):
        """Steps both, on the same gradients."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel():
                    self._update(parameter, group)
        self.optimizer.step()

    def _update(self, parameter, group):
        gradient = parameter.grad
        if hasattr(gradient, "placements"):
            gradient = gradient.redistribute(placements=parameter.placements)
        g = local(gradient).cpu().float()
        p = self.values.get(parameter, local(parameter).cpu()).float()
        state = self.state.setdefault(parameter, {"step": 0})
        t = state["step"] = state["step"] + 1
        keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        m, v, most = (state.get(key, torch.zeros(g.shape)).float() for key in keys)
        lr, (b1, b2) = float(group["lr"]), map(float, group["betas"])

        g = -g if group["maximize"] else g
        old, m = m, m + _f32(1 - b1) * (g - m)
        v = state["exp_avg_sq"] = _f32(b2) * v + (_f32(1 - b2) * g) * g
        if group["amsgrad"]:
            v = state["max_exp_avg_sq"] = torch.maximum(most, v)
        d = _root(v) * _f32(1 / math.sqrt(1 - b2**t)) + _f32(group["eps"])
        p = p * _f32(1 - lr * group["weight_decay"]) - _f32(lr / (1 - b1**t)) * (m / d)
        self.values[parameter] = p.to(parameter.dtype)
        is_vector = parameter.dim() < 2
        m = shortened(m, t, 7 if is_vector else 3)
        outdated = old.where(m.abs() < old.abs(), math.nan)
        state["exp_avg"] = stored(m, state["exp_avg_sq"], is_vector, outdated)

    def check(self):
        saved = self.optimizer.state_dict()["state"]
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        for index, parameter in enumerate(parameters):
            expected, actual = self.state.get(parameter, {}), saved.get(index, {})
            assert actual.keys() == expected.keys()
            if expected:
                assert_same(local(parameter), self.values[parameter])
                assert actual["step"] == expected["step"]
                for key in expected.keys() - {"step"}:
                    assert actual[key].shape == parameter.shape
                    assert_same(local(actual[key]), expected[key])


def assert_same_state(actual, expected):
    """Of two state dicts."""
    assert actual["param_groups"] == expected["param_groups"]
    assert actual["state"].keys() == expected["state"].keys()
    for index, state in expected["state"].items():
        assert actual["state"][index].keys() == state.keys()
        for key, value in state.items():
            assert_same(local(actual["state"][index][key]), local(value))

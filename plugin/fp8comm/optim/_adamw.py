from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from fp8comm.optim import _options, _state
from fp8comm.optim._launch import Launch
from fp8comm.optim._state import State

_Group = dict[str, Any]
_LOAD = "AdamW.load_state_dict"


def _keyed(own: _Group, packed: _Group) -> Iterator[tuple[torch.Tensor, object]]:
    """Each parameter, and its key in a state dict."""
    return zip(own["params"], packed["params"], strict=True)


def _sizes(groups: Sequence[_Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _live(group: _Group, parameter: torch.Tensor, state: State | None) -> State:
    """The state as the kernel takes it, whatever the optimizer holds."""
    if not state:
        return _state.initial(parameter, group["amsgrad"])
    if type(state.get(_state.STEP)) is int:
        return state
    # ZeroRedundancyOptimizer resumes by assigning the saved form, whose step is a tensor.
    _options.check_format("AdamW", group)
    what = f"AdamW: the state assigned to a parameter of shape {list(parameter.shape)}"
    return _state.restored(what, parameter, state, group["amsgrad"])


class AdamW(Optimizer):
    """torch.optim.AdamW with its first moment in FP8, or in bf16 for vectors.

    Parameters are fp32, bf16 or fp16, plain or DTensors. Each group takes one launch on each
    device, whatever `foreach` and `fused` say. `capturable` and `differentiable` are refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            # So that torch.optim.AdamW finds all its keys in a distributed checkpoint of this one.
            "decoupled_weight_decay": True,
            _options.FORMAT_KEY: _options.FORMAT,
        }
        _options.check("AdamW", defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _options.check("AdamW", group)
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("AdamW: a group lists a parameter twice; list a tied one once")
        self.param_groups.append(group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @_disable_dynamo
    @torch.no_grad()
    def _update(self) -> None:
        launches: list[Launch] = []
        fresh: dict[torch.Tensor, State] = {}
        for group in self.param_groups:
            by_device: dict[torch.device, Launch] = {}
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                state = self.state.get(parameter)
                if not state or type(state.get(_state.STEP)) is not int:
                    if parameter.numel() == 0:
                        continue
                    state = fresh[parameter] = _live(group, parameter, state)
                device = state[_state.MOMENT].device
                launch = by_device.get(device)
                if launch is None:
                    launch = by_device[device] = Launch(group, device)
                launch.add(parameter, gradient, state)
            launches += by_device.values()
        self.state.update(fresh)
        for launch in launches:
            launch.run()

    @torch.no_grad()
    def __getstate__(self) -> dict[str, Any]:
        # The saved form outlasts a release, and pickle cannot load PyTorch's FP8 tensors.
        states = defaultdict(dict, self.state)
        for group in self.param_groups:
            for p in filter(states.get, group["params"]):
                states[p] = _state.saved(p, _live(group, p, states[p]))
        return super().__getstate__() | {"state": states}

    @torch.no_grad()
    def __setstate__(self, state: dict[str, Any]) -> None:
        states = defaultdict(dict, state["state"])
        for group in state["param_groups"]:
            _options.check_format("AdamW", group)
            for p in filter(states.get, group["params"]):
                states[p] = _state.restored(
                    "AdamW: a pickled state", p, states[p], group["amsgrad"]
                )
        super().__setstate__(state | {"state": states})

    # Both conversions run as the innermost hook, so that the user's hooks see the saved form.

    def state_dict(self) -> StateDict:
        """With torch.optim.AdamW's keys. The first moment is a copy, decoded exactly."""

        @torch.no_grad()
        def decode(_: Optimizer, packed: StateDict) -> None:
            states = packed["state"]
            for own, group in zip(self.param_groups, packed["param_groups"], strict=True):
                for parameter, key in _keyed(own, group):
                    if states.get(key) and parameter.numel():
                        states[key] = _state.saved(parameter, _live(own, parameter, states[key]))
                    elif states and parameter.requires_grad and parameter.numel() == 0:
                        # Distributed checkpoint demands an entry for each trainable parameter.
                        states[key] = {}

        with self.register_state_dict_post_hook(decode, prepend=True):
            packed: StateDict = super().state_dict()
        return packed

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes this class's state or torch.optim.AdamW's. A refused one changes nothing."""
        loaded: dict[torch.Tensor, State] = {}

        @torch.no_grad()
        def encode(_: Optimizer, given: StateDict) -> StateDict:
            """Takes the tensors out, since Optimizer would cast them to the parameters' dtypes."""
            groups = self._restored_groups(given)
            others = dict(given["state"])
            for own, group in zip(self.param_groups, groups, strict=True):
                for parameter, key in _keyed(own, group):
                    if (state := others.pop(key, None)) and parameter.numel():
                        what = f"{_LOAD}: the state of parameter {key!r}"
                        loaded[parameter] = _state.restored(
                            what, parameter, state, group["amsgrad"]
                        )
            return {"state": others, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(encode),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def _restored_groups(self, given: StateDict) -> list[_Group]:
        if not {"state", "param_groups"} <= given.keys():
            raise ValueError(f"{_LOAD}: it takes 'state' and 'param_groups', as state_dict() gives")
        own, saved = self.param_groups, given["param_groups"]
        # A later format may differ in anything, so that is checked first.
        groups = [_options.restored(_LOAD, *pair) for pair in zip(own, saved, strict=False)]
        if _sizes(saved) != _sizes(own):
            raise ValueError(
                f"{_LOAD}: the state has groups of {_sizes(saved)} parameters, "
                f"and the optimizer of {_sizes(own)}"
            )
        return groups

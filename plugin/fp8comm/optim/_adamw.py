from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import torch
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from fp8comm._compat.dtensor import unwrapped_local
from fp8comm._compat.tracing import disable_dynamo, is_fake
from fp8comm.optim import _options, _state
from fp8comm.optim._launch import Launch, refuse_capture
from fp8comm.optim._moments import Moments
from fp8comm.optim._shards import check_wrapper
from fp8comm.optim._state import STEP, State, moments_of

_Group = dict[str, Any]
_LOAD = "AdamW.load_state_dict"


def _keyed(own: _Group, packed: _Group) -> Iterator[tuple[torch.Tensor, object]]:
    """Each parameter, and its key in a state dict."""
    return zip(own["params"], packed["params"], strict=True)


def _sizes(groups: Sequence[_Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


@torch.no_grad()
def _replan(group: _Group, parameter: torch.Tensor, state: State) -> Moments:
    """For a state that was assigned, as by offloading or by ZeroRedundancyOptimizer's resume."""
    _options.check_format("AdamW", group)
    shard = unwrapped_local(parameter)
    refuse_capture(shard.device, is_fake(shard))
    what = f"AdamW: the state assigned to a parameter of shape {list(parameter.shape)}"
    return _state.adopt(what, parameter, state, group["amsgrad"])


def _saved(group: _Group, parameter: torch.Tensor, state: State) -> State:
    moments = moments_of(state)
    if moments is None and _state.is_offloaded(parameter, state):
        return dict(state)
    lent = (moments or _replan(group, parameter, state)).lend(parameter)
    return state | lent


class AdamW(torch.optim.AdamW):
    """torch.optim.AdamW with its first moment in FP8, or in bf16 for vectors.

    Parameters are fp32, bf16 or fp16, plain or DTensors. Each group takes one launch on each
    device, whatever `foreach` and `fused` say. `capturable` and `differentiable` are refused.

    Sparse gradients, a parameter that is listed twice, and a step in a CUDA graph's capture are
    refused too. Under torch.compile the step runs eagerly. If `lr` or `betas` are CUDA tensors,
    each step waits for the GPU to read them.

    A parameter or gradient that is not contiguous, as with channels_last, costs a copy. So does a
    wrapper subclass. One that has no copy_ to and from a plain tensor, or that holds several
    tensors of its own shape, is refused when the optimizer is made.

    `state` has torch's keys, and entries that a wrapper adds are saved and loaded with the rest.
    Its moments are tensors of a subclass, with the shapes and dtypes of a state dict's:
    - Reading one decodes all of it, so clone() it to read many parts. Copies and pickles are plain.
    - Writing one, or a view of it, works as in torch. The next step rounds the first moment to FP8.
    - If another tensor is assigned, as offloading does, the next step copies it and replaces the
      entry.
    - `nbytes` and PyTorch's memory trackers give the memory that it really takes.
    - Reshaping in place, share_memory_(), tracing, and writing to its numpy() are errors.

    The tensors of a state dict are plain, and have the parameter's memory format. Until the next
    step they are the optimizer's own, as torch's are, so dcp.load into them restores the whole
    state. For that time the first moment takes two bytes, or four for a vector. Once a step has
    come between, a load into them makes the optimizer raise until load_state_dict() gets them.

    load_state_dict() copies the tensors, and never casts them to the parameter's dtype. It refuses
    an unknown format, and tensors of another shape or placement. A refused load changes nothing.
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
        # With `fused`, torch.optim.AdamW's own would promise GradScaler to unscale the gradients.
        Optimizer.__init__(self, params, defaults)

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _options.check("AdamW", group)
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("AdamW: a group lists a parameter twice; list a tied one once")
        for parameter in group["params"]:
            if parameter.requires_grad:
                check_wrapper(parameter)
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

    @disable_dynamo
    @torch.no_grad()
    def _update(self) -> None:
        launches: list[Launch] = []
        fresh: dict[torch.Tensor, State] = {}
        for group in self.param_groups:
            by_device: dict[str, Launch] = {}
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                state = self.state.get(parameter)
                if not state or (moments := moments_of(state)) is None:
                    if parameter.numel() == 0:
                        continue
                    if not state:
                        state = fresh[parameter] = _state.initial(parameter, group["amsgrad"])
                    moments = moments_of(state) or _replan(group, parameter, state)
                launch = by_device.get(moments.place)
                if launch is None:
                    launch = Launch(group, moments.device, moments.is_fake)
                    by_device[moments.place] = launch
                launch.add(parameter, gradient, moments, state[STEP])
            launches += by_device.values()
        for parameter, state in fresh.items():
            self.state[parameter].update(state)
        for launch in launches:
            launch.run()

    @torch.no_grad()
    def __setstate__(self, state: dict[str, Any]) -> None:
        states = defaultdict(dict, state["state"])
        for group in state["param_groups"]:
            _options.check_format("AdamW", group)
            for p in (p for p in group["params"] if states.get(p) and p.numel()):
                states[p] = _state.restored(
                    "AdamW: a pickled state", p, states[p], group["amsgrad"]
                )
        Optimizer.__setstate__(self, state | {"state": states})

    # Both conversions run as the innermost hook, so that the user's hooks see the saved form.

    def state_dict(self) -> StateDict:
        """Plain tensors under torch.optim.AdamW's keys. Until the next step, they are the state."""

        @torch.no_grad()
        def decode(_: Optimizer, packed: StateDict) -> None:
            states = packed["state"]
            for own, group in zip(self.param_groups, packed["param_groups"], strict=True):
                for parameter, key in _keyed(own, group):
                    if states.get(key) and parameter.numel():
                        states[key] = _saved(own, parameter, states[key])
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

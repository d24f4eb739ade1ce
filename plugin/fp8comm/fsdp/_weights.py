"""Gathers a unit's weights."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._arguments import WIDE
from fp8comm._recipe import Recipe, native
from fp8comm._torchao import is_wrapped, unwrap
from fp8comm.fsdp import _torchao
from fp8comm.fsdp._internals import Started, check_hooks_run_eagerly
from fp8comm.fsdp._unit import Member, Unit

_INTEGERS = {2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Weight:
    """How one parameter is handed to the extension."""

    member: Member
    shard_dtype: torch.dtype
    dtype: torch.dtype
    keep_fp8: bool
    # What to cast the shard to first, where the kernels have no such cast.
    cast: torch.dtype | None = None

    def native(self, peers: list[_C.Communicator]) -> _C.Parameter:
        member = self.member
        return _C.Parameter(
            member.name,
            member.parameter.shape,
            member.parameter.dim,
            self.shard_dtype,
            self.dtype,
            exempt=member.exempt,
            keep_fp8=self.keep_fp8,
            amax_peers=peers,
        )

    def route(self, recipe: Recipe) -> _C.Route:
        return _C.weight_route(self.native([]), native(recipe))


def _check_class(unit: Unit, member: Member) -> None:
    master = member.parameter.master
    if is_wrapped(master):
        if unit.group.reshards_to_fewer_ranks:
            raise ValueError(
                f"fsdp.enable: {member.name} is of torchao's all-gather subclass, which FSDP2 "
                "cannot regather after an integer reshard_after_forward; "
                "convert the model without enable_fsdp_float8_all_gather"
            )
    elif type(master).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(
        master, "fsdp_pre_all_gather"
    ):
        raise TypeError(
            f"fsdp.enable: {member.name} is a {type(master).__name__}; FP8 weights take plain "
            "tensors, so enable its unit with weights=None"
        )


def describe(unit: Unit, member: Member, recipe: Recipe) -> Weight:
    _check_class(unit, member)
    parameter = member.parameter
    source, dtype = parameter.master.dtype, parameter.unsharded_dtype
    keep_fp8 = (
        _torchao.takes_codes(parameter, recipe)
        and not member.exempt
        and source in WIDE
        and dtype in WIDE
        and not member.is_empty
        # FSDP2's own regather knows only wide values.
        and not unit.group.reshards_to_fewer_ranks
    )
    weight = Weight(member, source, dtype, keep_fp8)
    fallback = weight.route(recipe).fallback
    if not fallback or source == dtype or (source == torch.float32 and dtype in WIDE):
        return weight
    # Once cast to a wide type it would be quantized after all, so its bits go as integers.
    sent = _INTEGERS[dtype.itemsize] if source not in WIDE and dtype in WIDE else dtype
    return Weight(member, sent, sent, keep_fp8, cast=dtype)


def _special(weights: list[Weight]) -> list[Member]:
    return [
        weight.member
        for weight in weights
        if weight.keep_fp8
        or is_wrapped(weight.member.parameter.master)
        or weight.member.parameter.was_cast
    ]


def check_replaceable(members: list[Member]) -> None:
    """Raises if replacing their unsharded parameters would drop a gradient."""
    for member in members:
        if member.parameter.has_unreduced_gradient:
            raise RuntimeError(
                f"fsdp.enable: {member.name} has an accumulated gradient, which would be lost; "
                "cast it, or switch it to or from FP8, only after a backward that syncs gradients"
            )


class WeightGather:
    """Plans at the first unshard, when the shards are real and their dtypes are final."""

    def __init__(self, unit: Unit, recipe: Recipe) -> None:
        self._unit, self._recipe = unit, recipe
        self.weights = [describe(unit, member, recipe) for member in unit.members]
        self._plan: _C.WeightGather
        self._generation: int | None = None
        self._staged = self._wrapped = self._by_peers = False
        self._quantized = 0
        self._outputs: list[torch.Tensor] = []
        self._torchao_scales: _torchao.Scales | None = None
        self._snapshot: _C.Scales | None = None
        self._has_measured = False

    def special(self) -> list[Member]:
        """Those whose unsharded parameter is not what FSDP2 alone would make now."""
        return _special(self.weights)

    def _adopt(self, shards: list[torch.Tensor], generation: int) -> None:
        unit = self._unit
        weights = [describe(unit, member, self._recipe) for member in unit.members]
        # Only some ranks may have new tensors, so that alone must not cost the snapshot.
        if self._generation is None or weights != self.weights:
            check_hooks_run_eagerly()
            check_replaceable(_special(weights))
            communicator = _groups.communicator(unit.group.process_group)
            parameters = [weight.native(self._peers(weight)) for weight in weights]
            self._plan = _C.WeightGather(communicator, unit.name, parameters, native(self._recipe))
            self._by_peers = communicator.wants_peer_memory
            self._quantized = sum(
                not (w.member.is_empty or w.route(self._recipe).fallback) for w in weights
            )
            self.weights, self._outputs, self._snapshot = weights, [], None
        self._wrapped = any(map(is_wrapped, shards))
        self._staged = any(w.cast or w.member.parameter.offloaded for w in weights)
        self._generation = generation

    def _peers(self, weight: Weight) -> list[_C.Communicator]:
        if self._recipe.scaling != "tensor":
            return []
        return list(map(_groups.communicator, weight.member.parameter.model_parallel_groups()))

    def _stage(self, shards: list[torch.Tensor], stream: torch.Stream | None) -> list[torch.Tensor]:
        """Copies on the device. They belong to `stream`, and so need not outlive start()."""
        device = self._unit.group.device
        with torch.get_device_module(device).stream(stream):
            copies = (shard.detach().to(device, non_blocking=True) for shard in shards)
            return [
                copy.to(weight.cast).view(weight.shard_dtype) if weight.cast else copy
                for copy, weight in zip(copies, self.weights, strict=True)
            ]

    def start(
        self, shards: list[torch.Tensor], generation: int, replay: bool, stream: torch.Stream | None
    ) -> Started:
        """replay: it serves a backward, which must see what its forward saw."""
        if generation != self._generation:
            with torch._C._DisableFuncTorch():
                self._adopt(shards, generation)
        if self._by_peers and stream is None:
            # On the current stream it overlaps nothing, so it may as well decode as it reads.
            return partial(self._send, shards, replay, None)
        return self._send(shards, replay, stream, [])

    def _send(
        self,
        shards: list[torch.Tensor],
        replay: bool,
        stream: torch.Stream | None,
        outputs: list[torch.Tensor],
    ) -> _C.Message:
        if self._wrapped:
            shards = list(map(unwrap, shards))
        sources = self._stage(shards, stream) if self._staged else shards
        message = self._plan.start(sources, self._snapshot if replay else None, stream, outputs)
        if not replay:
            # After a second forward nothing says which one a backward is of, so it measures too.
            self._snapshot = None if self._has_measured else message.scales
            self._has_measured = True
        return message

    def _make_outputs(self) -> None:
        group, recipe = self._unit.group, self._recipe
        ranks = group.process_group.size()
        slots = {i: self._plan.magnitude_index(i) for i, w in enumerate(self.weights) if w.keep_fp8}
        scales = _torchao.Scales(list(slots.values()), recipe, group.device) if slots else None
        for member in self.special():
            member.parameter.forget_unsharded(member.name)
        outputs = []
        for i, weight in enumerate(self.weights):
            parameter = weight.member.parameter
            if scales and weight.keep_fp8:
                wrap = partial(scales.weight, parameter, slots[i])
                outputs.append(parameter.output(recipe.dtype, ranks, wrap))
            else:
                output = parameter.output(weight.cast or weight.dtype, ranks)
                outputs.append(output if output.dtype == weight.dtype else _alias(output, weight))
        self._outputs, self._torchao_scales = outputs, scales

    def finish(self, started: Started) -> list[torch.Tensor]:
        """Returns the outputs, in a list that stays the same while they do."""
        if not self._outputs:
            # They last, and so must not take on the modes of whichever call comes first.
            with torch.inference_mode(False), torch._C._DisableFuncTorch():
                self._make_outputs()
        message = started if isinstance(started, _C.Message) else started(self._outputs)
        self._plan.finish(message, self._outputs)
        if self._torchao_scales is not None:
            with torch._C._DisableFuncTorch():
                self._torchao_scales.update(self._plan.magnitudes(message))
        return self._outputs

    def end_step(self) -> None:
        self._snapshot, self._has_measured = None, False

    def count_regather(self, group: dist.ProcessGroup) -> None:
        if self._quantized:
            _groups.communicator(group).count_fallbacks("post_forward_regather", self._quantized)


def _alias(output: torch.Tensor, weight: Weight) -> torch.Tensor:
    # A view needs the storage that a reshard has freed.
    output.untyped_storage().resize_(output.nbytes)
    return output.view(weight.dtype)

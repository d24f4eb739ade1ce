"""Gathers a unit's weights."""

from functools import partial

import torch
import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._compat.fsdp.gather_hook import StartedGather
from fp8comm._compat.fsdp.versions import check_hooks_run_eagerly
from fp8comm._compat.torchao import is_wrapped, unwrap
from fp8comm._compat.tracing import disable_functorch
from fp8comm._recipe import code_dtype
from fp8comm._routing import RecipeChoice
from fp8comm._stats import count_fallbacks
from fp8comm.fsdp import _float8_linear, _keep
from fp8comm.fsdp._unit import Unit
from fp8comm.fsdp._weights import Weight, check_replaceable, weights_of


class WeightGather:
    """Plans at the first unshard, when the shards are real and their dtypes are final."""

    def __init__(self, unit: Unit, weights: list[Weight], choice: RecipeChoice) -> None:
        self._unit, self.weights, self._choice = unit, weights, _keep.choice_for(unit, choice)
        self.parameters = [weight.member.parameter for weight in weights]
        self.quantized = 0
        self._plan: _C.WeightGather
        self._generation: int | None = None
        self._staged = self._wrapped = self._by_peers = False
        self._outputs: list[torch.Tensor] = []
        # Those of the weights that keep_fp8 keeps, by their number.
        self._scales: dict[int, torch.Tensor] = {}
        self._torchao_scales: _float8_linear.Scales | None = None

    def _replan(self, shards: list[torch.Tensor], generation: int) -> None:
        unit, choice = self._unit, self._choice
        weights = weights_of(unit, choice)
        if self._generation is None or weights != self.weights:
            check_hooks_run_eagerly()
            check_replaceable("fsdp.enable", weights)
            communicator = _groups.communicator(unit.group.process_group)
            parameters = [w.payload.native(w.member.name, self._peers(w)) for w in weights]
            recipes = choice.for_gather(weight.payload for weight in weights)
            self._plan = _C.WeightGather(
                communicator, unit.group.device, unit.name, parameters, *recipes
            )
            self._by_peers = self._plan.wants_peer_memory
            self.quantized = sum(weight.payload.is_quantized for weight in weights)
            self.weights, self._outputs = weights, []
        self._wrapped = any(map(is_wrapped, shards))
        self._staged = any(w.needs_cast or w.member.parameter.offloaded for w in weights)
        self._generation = generation

    def _peers(self, weight: Weight) -> list[_C.Communicator]:
        recipe = self._choice.kept if weight.payload.keep_fp8 else self._choice.recipe
        if recipe.scaling != "tensor":
            return []
        return list(map(_groups.communicator, weight.member.parameter.part.peers))

    def _stage(self, shards: list[torch.Tensor], stream: torch.Stream | None) -> list[torch.Tensor]:
        """Copies the shards to the device, on `stream`, so the copies need not outlive start()."""
        device = self._unit.group.device
        with torch.get_device_module(device).stream(stream):
            return [
                shard.detach().to(device, non_blocking=True).to(weight.payload.source)
                for shard, weight in zip(shards, self.weights, strict=True)
            ]

    def start(
        self, shards: list[torch.Tensor], generation: int, stream: torch.Stream | None
    ) -> StartedGather:
        if generation != self._generation:
            with disable_functorch():
                self._replan(shards, generation)
        if self._by_peers and stream is None:
            # On the current stream it overlaps nothing, so it may as well decode as it reads.
            return partial(self._send, shards, None)
        return self._send(shards, stream, [])

    def _send(
        self, shards: list[torch.Tensor], stream: torch.Stream | None, outputs: list[torch.Tensor]
    ) -> _C.PendingWeights:
        if self._wrapped:
            shards = list(map(unwrap, shards))
        sources = self._stage(shards, stream) if self._staged else shards
        return self._plan.start(sources, stream, outputs, self._scales if outputs else {})

    def forget_unsharded(self, spare_kept: bool = False) -> None:
        for weight in self.weights:
            if weight.differs_from_stock and not (spare_kept and weight.is_kept):
                weight.member.parameter.forget_unsharded(weight.member.name)

    def _make_outputs(self) -> None:
        unit, kept = self._unit, self._choice.kept
        for_torchao = [
            i for i, w in enumerate(self.weights) if w.payload.keep_fp8 and not w.is_kept
        ]
        slots = {i: self._plan.scale_index(i) for i in for_torchao}
        scales = _float8_linear.Scales(list(slots.values()), unit.group.device) if slots else None
        self.forget_unsharded(spare_kept=True)
        outputs, self._scales = [], {}
        for i, weight in enumerate(self.weights):
            parameter = weight.member.parameter
            if weight.is_kept:
                codes, self._scales[i] = _keep.make_outputs(unit, weight.member, kept)
                outputs.append(codes)
            elif scales and i in slots:
                wrap = partial(scales.weight, parameter, slots[i])
                outputs.append(parameter.output(code_dtype(kept), unit.ranks, wrap))
            else:
                outputs.append(parameter.output(weight.payload.dtype, unit.ranks))
        self._outputs, self._torchao_scales = outputs, scales

    def finish(self, started: StartedGather) -> list[torch.Tensor]:
        """Returns the outputs. The list is the same object until they are made anew."""
        if not self._outputs:
            # Later calls reuse them, so they must not be inference or functorch tensors.
            with torch.inference_mode(False), disable_functorch():
                self._make_outputs()
        message = started if isinstance(started, _C.PendingWeights) else started(self._outputs)
        self._plan.finish(message, self._outputs, self._scales)
        if self._torchao_scales is not None:
            with disable_functorch():
                self._plan.write_scales(message, self._torchao_scales.values)
        if _C.capture_id(self._unit.group.device) is not None:
            self._keep_for_replays()
        return self._outputs

    def _keep_for_replays(self) -> None:
        """A CUDA graph writes to what resharding does not free, even after exact or enable."""
        for_torchao = [self._torchao_scales.values] if self._torchao_scales else []
        self._unit.group.keep_alive([*self._outputs, *self._scales.values(), *for_torchao])

    def count_regather(self, group: dist.ProcessGroup) -> None:
        count_fallbacks(group, ["post_forward_regather"] * self.quantized)

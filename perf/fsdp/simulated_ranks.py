"""FSDP2's ranks in one process, with fp32 shards and bf16 weights and gradients.

The ranks take turns on one copy of the weights. What they would send goes through fp8comm's
kernels, as a gather in a group of one rank.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn

import fp8comm
from fp8comm import _names, _policy, _routing
from fp8comm._kept import matmuls
from fp8comm._kept.weight import KeptWeight


class Wire:
    """Rounds what `enable` would with these arguments. `alone` has one rank."""

    def __init__(
        self,
        model: nn.Module,
        weights: fp8comm.Recipe | str,
        grads: str,
        alone: dist.ProcessGroup,
        keep_fp8: bool = False,
    ) -> None:
        for_weights = _routing.as_choice("Wire", "weights", weights)
        for_grads = _routing.as_choice("Wire", "grads", grads)
        assert for_weights
        assert for_grads
        self.weights, self.grads = for_weights.recipe, for_grads.recipe
        if self.grads.scaling in ("tensor", "tile"):
            raise ValueError(f"grads is {grads!r}, whose scales would span the slices of ranks")
        self._alone = alone

        candidates = [
            _policy.Candidate([(module, name)], parameter.shape, torch.bfloat16, True)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
        ]
        verdicts = _policy.decide("Wire", _names.module_paths(model), candidates, ())
        self.exact_weights = {verdict.name for verdict in verdicts if verdict.weight}
        self.exact_grads = {verdict.name for verdict in verdicts if verdict.gradient}
        linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
        self.kept = {f"{name}.weight" for name in linears if keep_fp8} - self.exact_weights

    def kept_weight(self, master: torch.Tensor) -> nn.Parameter:
        """What keep_fp8 hands to a linear layer."""
        if reason := matmuls.obstacle(master.shape, "tile", master.device):
            raise ValueError(f"a linear layer would not multiply in FP8 ({reason})")
        tiles, group = fp8comm.quantize(master, "tile"), self._alone.group_name
        return nn.Parameter(
            KeptWeight(tiles.data, tiles.scale, torch.bfloat16, "tile", False, group)
        )

    def weight(self, name: str, master: torch.Tensor) -> torch.Tensor:
        if name in self.exact_weights:
            return master
        return fp8comm.all_gather(master, self.weights, out_dtype=torch.bfloat16, group=self._alone)

    def gradient(self, name: str, own: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
        """A rank's gradient, as the owners of its slices see it."""
        if name in self.exact_grads:
            return own
        seen = fp8comm.all_gather(own, self.grads, out_dtype=torch.float32, group=self._alone)
        seen.chunk(ranks)[rank].copy_(own.chunk(ranks)[rank])
        return seen


class Ranks:
    """`masters` returns its loss. Without a `wire` nothing is rounded beyond bf16."""

    def __init__(self, masters: nn.Module, wire: Wire | None) -> None:
        self.masters, self.wire = masters, wire
        self.unsharded = copy.deepcopy(masters)
        # FSDP2 leaves buffers as they are.
        for parameter in self.unsharded.parameters():
            parameter.data = parameter.data.bfloat16()
        self.kept = wire.kept if wire else set()
        self._parameters = [
            (name, master, self.unsharded.get_parameter(name))
            for name, master in masters.named_parameters()
        ]

    @torch.no_grad()
    def gather(self, exact: bool = False) -> None:
        for name, master, weight in self._parameters:
            if self.wire and name in self.kept:
                layer = self.unsharded.get_submodule(name.removesuffix(".weight"))
                layer.weight = weight.copy_(master) if exact else self.wire.kept_weight(master)
            else:
                weight.copy_(self.wire.weight(name, master) if self.wire and not exact else master)

    def backward(self, batches: torch.Tensor) -> torch.Tensor:
        """Takes a batch for each rank, sets the masters' gradients, and returns the mean loss."""
        self.gather()
        ranks, losses = len(batches), []
        totals: dict[str, torch.Tensor] = {}
        for rank, batch in enumerate(batches):
            loss = self.unsharded(batch)
            loss.backward()
            losses.append(loss.detach())
            for name, weight in self.unsharded.named_parameters():
                own, weight.grad = weight.grad, None
                assert own is not None
                term = self.wire.gradient(name, own, rank, ranks) if self.wire else own
                totals[name] = totals[name].add_(term) if rank else term.float()
        for name, master, weight in self._parameters:
            mean = torch.div(totals[name], ranks, out=torch.empty_like(weight))
            master.grad = totals[name].copy_(mean)
        return torch.stack(losses).mean()

    def evaluate(self, batches: torch.Tensor, exact: bool) -> list[float]:
        """The loss of each batch, on the weights as they are gathered or, if `exact`, saved."""
        self.gather(exact)
        # Under no_grad, compiled modules would be compiled again.
        return torch.stack([self.unsharded(batch).detach() for batch in batches]).tolist()

"""FSDP with FP8 as the contract has it, in plain PyTorch: no FSDP2, and no call of the library."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import oracle
from reference import over_the_wire, slice_sum
from samples import WIDE


@torch.no_grad()
def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def cuts(length, ranks):
    step = math.ceil(length / ranks)
    return [min(rank * step, length) for rank in range(ranks + 1)]


def slice_of(whole, dim, group):
    start, end = cuts(whole.shape[dim], group.size())[group.rank() :][:2]
    return whole.narrow(dim, start, end - start)


def _bytes_of(tensor):
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def from_every_rank(tensors, group):
    """A list by rank for each name, on the CPU."""
    # Arrays pickle much faster than tensors.
    own = {name: (x.shape, _bytes_of(x.cpu().contiguous()).numpy()) for name, x in tensors.items()}
    everyones = [own] * group.size()
    if group.size() > 1:
        dist.all_gather_object(everyones, own, group)

    def restored(dtype, shape, array):
        tensor = torch.empty(shape, dtype=dtype)
        _bytes_of(tensor).copy_(torch.from_numpy(array))
        return tensor

    return {
        name: [restored(x.dtype, *theirs[name]) for theirs in everyones]
        for name, x in tensors.items()
    }


def group_extents(shape, scaling):
    if scaling == "tensor":
        return list(shape)
    rows, columns = oracle.GROUPS[scaling]
    return [1] * (len(shape) - 2) + [rows, columns or shape[-1]]


def scale_bytes(shape, scaling):
    extents = zip(shape, group_extents(shape, scaling), strict=True)
    groups = math.prod(math.ceil(length / extent) for length, extent in extents)
    return groups * (1 if scaling == "mx" else 4)


def all_reduced(terms, recipe, divisor, place):
    """Of one matrix from each rank, which is number `place` of a list.

    Each rank sums a near-equal slice, and `place` decides which ranks get the longer ones.
    """
    shape, dtype, ranks = terms[0].shape, terms[0].dtype, len(terms)
    if recipe is None:
        wide = torch.promote_types(dtype, torch.float32)
        return (functools.reduce(torch.add, [x.to(wide) for x in terms]) / divisor).to(dtype)
    if recipe.scaling not in ("row", "tile"):
        terms = [x.flatten() for x in terms]
    step = 1 if recipe.scaling == "row" else 128
    steps = math.ceil(len(terms[0]) / step)
    bounds = [(steps * rank + place % ranks) // ranks * step for rank in range(ranks + 1)]
    slices = [[x[bounds[owner] : bounds[owner + 1]] for x in terms] for owner in range(ranks)]
    sums = [slice_sum(slices[owner], owner, recipe) / divisor for owner in range(ranks)]
    return torch.cat([over_the_wire(total, recipe, dtype) for total in sums]).view(shape)


@dataclass
class Unit:
    mesh: DeviceMesh
    reshard_after_forward: bool | int
    names: list
    weights: object = None
    grads: object = None
    exempt: tuple = ()
    unsharded: bool = False
    resharded_in_part: bool = False

    @property
    def group(self):
        return self.mesh.get_group(self.mesh.ndim - 1)

    @property
    def replicas(self):
        return self.mesh.get_group(0) if self.mesh.ndim == 2 else None


class Twin:
    """Trains this rank's shards of an unsharded `model`, and notes what FSDP2 must see and send.

    `meshes` has one for each unit's module name, the innermost first.
    """

    def __init__(self, model, meshes, policy, dim_of, reshard_after_forward):
        self.model, self.policy = model, policy
        self.notes, self.traffic = {}, Counter()
        self.reshard_after_backward = True
        self._told_to_stay = reshard_after_forward is False
        self._forwards = self._backwards = self._steps = 0
        self._losses, self._awaiting_backward = [], set()
        self._unreduced, self._unshared = {}, {}

        self.units, self._dims, self._leaves, self.shards = {}, {}, {}, {}
        self._masters = dict(model.named_parameters())
        for path, mesh in meshes.items():
            module = model.get_submodule(path)
            names = [name for name, _ in module.named_parameters(path) if name not in self.shards]
            reshard = bool(path) if reshard_after_forward is None else reshard_after_forward
            unit = self.units[path] = Unit(mesh, reshard, names)
            module.register_forward_hook(functools.partial(self._after_forward, path))
            for name in names:
                master = self._masters[name]
                self._dims[name] = dim_of(master)
                shard = slice_of(local(master), self._dims[name], unit.group)
                self.shards[name] = shard.clone(memory_format=torch.contiguous_format)
                leaf = master.detach().to(self._unsharded_dtype(master), copy=True)
                self._leaves[name] = leaf.requires_grad_(master.requires_grad)

    def parameters(self):
        return [self.shards[name] for name in self._masters]

    def enable(self, scope, weights, grads, exempt):
        for path, unit in self.units.items():
            if path.startswith(scope):
                unit.weights, unit.grads, unit.exempt = weights, grads, exempt

    def requires_grad_(self, name, wanted):
        self._leaves[name].requires_grad_(wanted)

    def wholes(self):
        """The master weights, as each one's FSDP group holds them."""
        result = {}
        for group, shards in self._by_group(self.shards, "group"):
            for name, parts in from_every_rank(shards, group).items():
                result[name] = torch.cat(parts, self._dims[name])
        return result

    def unshard(self, *paths):
        self._round_weights()
        for path in paths:
            self._gather(self.units[path])

    def reshard(self, *paths):
        for path in paths:
            self.units[path].unsharded = False

    def forward(self, batch, **options):
        self._forwards += 1
        self._round_weights()
        loss = torch.func.functional_call(self.model, self._leaves, tuple(batch), options)
        self.notes[f"loss {self._forwards}"] = loss.detach()
        if loss.requires_grad:
            self._losses.append(loss)

    def backward(self, scale=1, scatter=True, all_reduce=True):
        (sum(self._losses) * scale).backward()
        self._losses.clear()
        for name, leaf in self._leaves.items():
            if leaf.grad is not None:
                _accumulate(self._unreduced, name, local(leaf.grad).to(self._reduce_dtype(name)))
                leaf.grad = None
        for path in self._awaiting_backward:
            self._gather(self.units[path])
        self._awaiting_backward.clear()
        if self.reshard_after_backward:
            self.reshard(*self.units)
        if scatter:
            self._reduce_scatter()
            if all_reduce:
                self._all_reduce()
        self._backwards += 1
        for name, shard in self.shards.items():
            if shard.grad is not None:
                self.notes[f"{name}.grad after backward {self._backwards}"] = shard.grad.clone()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._steps += 1
        for name, shard in self.shards.items():
            self.notes[f"shard of {name} after step {self._steps}"] = shard.clone()

    def count_gather(self, path):
        """One beyond the usual schedule, such as a mistargeted prefetch."""
        self._gather(self.units[path])
        self.reshard(path)

    def _unit_of(self, name):
        return next(unit for unit in self.units.values() if name in unit.names)

    def _by_group(self, tensors, which):
        groups = {}
        for name, tensor in tensors.items():
            groups.setdefault(getattr(self._unit_of(name), which), {})[name] = tensor
        return groups.items()

    def _unsharded_dtype(self, master):
        override = getattr(self.policy, "param_dtype_override_fn", None)
        return (override and override(master)) or self.policy.param_dtype or master.dtype

    def _reduce_dtype(self, name):
        implied = self._leaves if torch.__version__ < "2.15" else self._masters
        return self.policy.reduce_dtype or implied[name].dtype

    def _fallback(self, name, recipe, dtype, shape=None):
        shape = shape or local(self._masters[name]).shape
        if any(fnmatchcase(name, pattern) for pattern in self._unit_of(name).exempt):
            return "exempt"
        if dtype not in WIDE:
            return "dtype"
        if len(shape) < 2:
            return "vector"
        if shape.numel() + scale_bytes(shape, recipe.scaling) >= shape.numel() * dtype.itemsize:
            return "no_gain"
        return None

    def _is_quantized(self, name, recipe, dtype):
        empty = self._masters[name].numel() == 0
        return not (recipe is None or empty or self._fallback(name, recipe, dtype))

    def _count(self, unit, recipe, dtypes):
        if recipe and dtypes and unit.group.size() > 1:
            self.traffic["collectives"] += 1
            for name, dtype in dtypes.items():
                if self._masters[name].numel() and (why := self._fallback(name, recipe, dtype)):
                    self.traffic[why] += 1

    def _round_weights(self):
        for name, whole in self.wholes().items():
            unit, leaf = self._unit_of(name), self._leaves[name]
            if unit.unsharded:
                continue
            if not self._is_quantized(name, unit.weights, leaf.dtype):
                value = whole.to(leaf.dtype)
            elif self._shares_amax(name):
                value = self._round_with_peers(whole, leaf, unit.weights)
            else:
                value = over_the_wire(whole, unit.weights, leaf.dtype)
            local(leaf).data.copy_(value)

    def _shares_amax(self, name):
        scaling = self._unit_of(name).weights.scaling
        return scaling == "tensor" and isinstance(self._leaves[name], DTensor)

    @staticmethod
    def _round_with_peers(whole, leaf, recipe):
        peers = leaf.device_mesh.get_group()
        stacked = torch.stack(from_every_rank({"": whole}, peers)[""])
        return over_the_wire(stacked, recipe, leaf.dtype)[peers.rank()]

    def _spans_ranks(self, name, unit):
        shape, dim = local(self._masters[name]).shape, self._dims[name]
        extent = group_extents(shape, unit.weights.scaling)[dim]
        cut = any(at % extent and at < shape[dim] for at in cuts(shape[dim], unit.group.size()))
        return unit.group.size() > 1 and (cut or unit.weights.scaling == "tensor")

    def _gather(self, unit):
        if unit.unsharded:
            return
        unit.unsharded = True
        dtypes = {name: self._leaves[name].dtype for name in unit.names}
        quantized = [
            name for name in dtypes if self._is_quantized(name, unit.weights, dtypes[name])
        ]
        if unit.resharded_in_part:
            unit.resharded_in_part = False
            self.traffic["post_forward_regather"] += len(quantized)
            return
        self._count(unit, unit.weights, dtypes)
        self.traffic["collectives"] += any(self._spans_ranks(name, unit) for name in quantized)
        self.traffic["collectives"] += any(map(self._shares_amax, quantized))

    def _after_forward(self, path, module, arguments, output):
        unit = self.units[path]
        # Rounded weights stay only for a backward, or if they were there before.
        stays = unit.unsharded or output.requires_grad or self._told_to_stay
        leaves_nothing = unit.weights and not stays
        self._gather(unit)
        reshard = True if leaves_nothing else unit.reshard_after_forward
        if reshard:
            unit.unsharded = False
            unit.resharded_in_part = reshard is not True and reshard < unit.group.size()
        if output.requires_grad:
            self._awaiting_backward.add(path)
        for name in unit.names:
            weight = local(self._leaves[name]).clone()
            self.notes[f"{name} in forward {self._forwards}"] = weight
            if output.requires_grad:
                self.notes[f"{name} in the backward of forward {self._forwards}"] = weight

    def _divisors(self, unit, dtype):
        """Before the sum, in it, in the all-reduce, and last. fp16's are FSDP2's up to 4 ranks."""
        ranks = unit.mesh.size()
        if dtype not in (torch.float32, torch.bfloat16):
            return min(ranks, 2), 1, 1, ranks / min(ranks, 2)
        return 1, unit.group.size(), ranks // unit.group.size(), 1

    def _reduce_scatter(self):
        gradients, self._unreduced = self._unreduced, {}
        for unit in self.units.values():
            present = {name: gradients[name].dtype for name in unit.names if name in gradients}
            self._count(unit, unit.grads, present)
        for group, own in self._by_group(gradients, "group"):
            for name, everyones in from_every_rank(own, group).items():
                unit, dtype = self._unit_of(name), own[name].dtype
                before, divisor, _, _ = self._divisors(unit, dtype)
                terms = [slice_of(g / before, self._dims[name], group) for g in everyones]
                terms = [term.to(torch.promote_types(dtype, torch.float32)) for term in terms]
                if self._is_quantized(name, unit.grads, dtype):
                    terms = [
                        term if rank == group.rank() else over_the_wire(term, unit.grads)
                        for rank, term in enumerate(terms)
                    ]
                total = functools.reduce(torch.add, terms)
                _accumulate(self._unshared, name, (total / divisor).to(dtype).contiguous())

    def _all_reduce(self):
        sums, self._unshared = self._unshared, {}
        for unit in self.units.values():
            own = {name: sums[name] for name in unit.names if name in sums}
            if own and unit.replicas is not None and unit.replicas.size() > 1:
                sums |= self._among_replicas(unit, own)
        for name, total in sums.items():
            shard = self.shards[name]
            gradient = (total / self._divisors(self._unit_of(name), total.dtype)[3]).to(shard)
            shard.grad = gradient if shard.grad is None else shard.grad + gradient

    def _among_replicas(self, unit, own):
        shapes = {name: self._padded_shape(name, unit) for name in own}
        flattens = unit.grads and unit.grads.scaling not in ("row", "tile")
        results, quantizes = {}, False
        for place, (name, terms) in enumerate(from_every_rank(own, unit.replicas).items()):
            shape, dtype = shapes[name], own[name].dtype
            grouped = torch.Size([1, shape.numel()]) if flattens and len(shape) > 1 else shape
            recipe = unit.grads if shape.numel() else None
            if recipe and (why := self._fallback(name, recipe, dtype, grouped)):
                self.traffic[why] += 1
                recipe = None
            quantizes |= recipe is not None
            box = tuple(map(slice, own[name].shape))
            padded = torch.zeros(len(terms), *shape, dtype=dtype)
            padded[(slice(None), *box)] = torch.stack(terms)
            divisor = self._divisors(unit, dtype)[2]
            results[name] = all_reduced(list(padded), recipe, divisor, place)[box]
        if unit.grads:
            self.traffic["collectives"] += 2 if quantizes else 1
        return results

    def _padded_shape(self, name, unit):
        shape, dim = list(local(self._masters[name]).shape), self._dims[name]
        shape[dim] = cuts(shape[dim], unit.group.size())[1]
        return torch.Size(shape)


def _accumulate(totals, name, term):
    totals[name] = totals[name] + term if name in totals else term

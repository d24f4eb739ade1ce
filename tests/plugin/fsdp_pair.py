"""Trains a model under FSDP2 beside its twin, and then compares all that either saw.

Nothing is asserted before `check`, so a fault on one rank strands no other.
"""

import copy
import functools
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import fp8comm
import oracle
from fsdp_models import initialized
from fsdp_reference import Twin, local

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
FP16 = MixedPrecisionPolicy(torch.float16, torch.float16)
FP32_REDUCE = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
FP32 = MixedPrecisionPolicy()
# Powers of two, whose products are exact however a kernel fuses them.
SGD = functools.partial(torch.optim.SGD, lr=2**-4, momentum=0.5)


def traffic():
    totals = fp8comm.stats()
    return Counter(totals["fallbacks"], collectives=totals["collectives"])


def differences(actual, expected):
    if actual.element_size() == 8 and actual.dtype == expected.dtype:
        actual, expected = actual.view(torch.int32), expected.view(torch.int32)
    return oracle.differences(actual, expected)


def train(side, batches):
    for batch in batches:
        side.forward(batch)
        side.backward()
        side.step()


class Run:
    """The model under FSDP2, with the methods of a Twin. It never waits for the GPU."""

    def __init__(self, model, watch):
        self.model, self.notes = model, []
        self._forwards = self._backwards = self._steps = 0
        self._losses = []
        # Taken before any wrapper changes them.
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._names = list(names.values())
        for module in model.modules():
            if watch and (own := [names[p] for p in module.parameters(recurse=False)]):
                module.register_forward_hook(functools.partial(self._watch, own))

    @property
    def shards(self):
        return dict(zip(self._names, self.model.parameters(), strict=True))

    def _note(self, label, tensors):
        for name, tensor in tensors.items():
            if tensor is not None:
                self.notes.append((label.format(name), local(tensor).clone()))

    def _watch(self, names, module, arguments, output):
        weights = dict(zip(names, module.parameters(recurse=False), strict=True))
        self._note(f"{{}} in forward {self._forwards}", weights)
        if output.requires_grad:
            label = f"{{}} in the backward of forward {self._forwards}"
            output.register_hook(lambda _: self._note(label, weights))

    def forward(self, batch, **options):
        self._forwards += 1
        loss = self.model(*batch, **options)
        self._note("{}", {f"loss {self._forwards}": loss})
        if loss.requires_grad:
            self._losses.append(loss)

    def backward(self, scale=1, scatter=True, all_reduce=True):
        self.model.set_requires_gradient_sync(scatter)
        self.model.set_requires_all_reduce(all_reduce)
        (sum(self._losses) * scale).backward()
        self._losses.clear()
        self._backwards += 1
        shards = self.shards.items()
        gradients = {name: shard.grad for name, shard in shards if isinstance(shard, DTensor)}
        self._note(f"{{}}.grad after backward {self._backwards}", gradients)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._steps += 1
        self._note(f"shard of {{}} after step {self._steps}", self.shards)


class Pair:
    """Shards `model.units` and the root over `mesh`, or over their entry in `meshes`.

    `prepare` changes both models before that, and `wrap` only FSDP2's. With `as_lists`, a unit is
    the list of its children. Other options are fully_shard's.
    """

    def __init__(
        self,
        model,
        mesh,
        policy=BF16,
        *,
        meshes=None,
        dim_of=lambda parameter: 0,
        prepare=lambda model: None,
        wrap=lambda model: None,
        as_lists=False,
        watch=True,
        optimizer=SGD,
        reshard_after_forward=None,
        **options,
    ):
        self.device, self.policy, self._optimizer = mesh.device_type, policy, optimizer
        self.model = initialized(model).to(self.device)
        plain = copy.deepcopy(model)
        meshes = (meshes or {}) | dict.fromkeys([*model.units, ""], mesh)
        prepare(plain)
        self.twin = Twin(plain, meshes, policy, dim_of, reshard_after_forward)
        prepare(model)
        self.run = Run(model, watch)
        wrap(model)
        for path, its_mesh in meshes.items():
            module = model.get_submodule(path)
            fully_shard(
                list(module.children()) if as_lists and path else module,
                mesh=its_mesh,
                mp_policy=policy,
                shard_placement_fn=lambda parameter: Shard(dim_of(parameter)),
                reshard_after_forward=reshard_after_forward,
                **options,
            )
        self.make_optimizers()
        self._watch, self._batches, self._traffic = watch, 0, traffic()
        # Ranks that differ only along a tensor-parallel mesh take the same batches.
        self._data_rank = mesh.mesh.flatten().tolist().index(dist.get_rank())

    def make_optimizers(self):
        self.twin.optimizer = self._optimizer(self.twin.parameters())
        self.run.optimizer = self._optimizer(self.model.parameters())

    def enable(self, weights="block", grads="block", exempt=(), scope=""):
        """Every matrix is rounded, as the twin has it. test_policy.py covers those that are not."""
        module = self.model.get_submodule(scope)
        fp8comm.fsdp.enable(module, weights=weights, grads=grads, exempt=exempt, include=["*"])
        recipes = [fp8comm.Recipe(r) if isinstance(r, str) else r for r in (weights, grads)]
        self.twin.enable(scope, *recipes, exempt)
        return self

    def batch(self, tensors=None):
        """The next one of this rank, or `tensors`, as FSDP2 would cast it."""
        self._batches += 1
        tensors = tensors or self.model.batch(1000 * self._batches + 100 * self._data_rank)

        def cast(x):
            return x.to(self.device, self.policy.param_dtype if x.is_floating_point() else None)

        return [x if x is None else cast(x) for x in tensors]

    def forward(self, tensors=None, **options):
        batch = self.batch(tensors)
        self.twin.forward(batch, **options)
        self.run.forward(batch, **options)

    def backward(self, **options):
        self.twin.backward(**options)
        self.run.backward(**options)

    def step(self):
        self.twin.step()
        self.run.step()

    def train(self, steps=2):
        train(self, [None] * steps)
        return self

    def check_bits(self):
        expected = self.twin.notes
        if not self._watch:
            expected = {label: x for label, x in expected.items() if "forward" not in label}
        unmatched = {label for label, _ in self.run.notes} ^ set(expected)
        assert not unmatched, f"only one side has {sorted(unmatched)}"
        for label, actual in self.run.notes:
            wrong = differences(actual, expected[label])
            assert not wrong, f"{label}: {wrong} elements differ:\n{actual}\n{expected[label]}"

    def check(self):
        """Also compares the counts of collectives and fallbacks, and returns them."""
        self.check_bits()
        sent = traffic() - self._traffic
        assert sent == self.twin.traffic, f"counted {sent}, not {self.twin.traffic}"
        return sent

"""Each rank's own gradients are known to all, so every average is checked against the oracle."""

import contextlib
import copy
import gc
import io
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import fp8comm
from fp8comm import Recipe
from fsdp_reference import from_every_rank
from reference import over_the_wire, slice_sum
from samples import E5M2, WIDE, assert_same, counted, fallbacks, noise, stall

BLOCK = Recipe()
SHAPES = {"first": (40, 50), "bias": (77,), "stack": (2, 9, 33), "tall": (260, 6), "gain": ()}
VECTORS = ("bias", "gain")
# DDP starts with one bucket, and then makes several of this size.
SMALL_BUCKETS = {"bucket_cap_mb": 0.002}


class Bag(nn.Module):
    """Its input is its gradients, by name. A parameter that has none is unused."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, gradients):
        return sum((getattr(self, name) * x).sum().float() for name, x in gradients.items())


def wrap(group, device, module=None, **options):
    return DDP((module or Bag()).to(device), process_group=group, init_sync=False, **options)


def drawn(model, ranks, step=0):
    """Every rank's gradients, on the CPU."""
    return [
        {
            name: noise(*p.shape, dtype=p.dtype, seed=100 * step + 10 * rank + index)
            for index, (name, p) in enumerate(model.module.named_parameters())
        }
        for rank in range(ranks)
    ]


def backward(model, everyones, scale=lambda loss: loss):
    own = everyones[model.process_group.rank()]
    scale(model({name: x.to(model.device) for name, x in own.items()})).backward()


def gradients(model):
    return {name: p.grad for name, p in model.module.named_parameters() if p.grad is not None}


def assert_average(actual, terms, recipe, factor=1):
    """Which rank sums which scale group is the library's choice, so any may have."""
    actual, ranks = actual.cpu(), len(terms)
    if recipe is None or ranks == 1:
        return assert_same(
            actual, (sum(x.float() for x in terms) / ranks).to(actual.dtype) * factor
        )
    if recipe.scaling in ("block", "mx"):
        actual, terms = actual.flatten(), [x.flatten() for x in terms]
    sums = [slice_sum(terms, owner, recipe) / ranks for owner in range(ranks)]
    options = torch.stack([over_the_wire(total, recipe, actual.dtype) * factor for total in sums])
    wrong = (options != actual).all(0).sum()
    assert wrong == 0, f"{wrong} of {actual.numel()} elements differ"


def check(model, everyones, recipe=BLOCK, wide=VECTORS):
    ours = gradients(model)
    copies = from_every_rank(ours, model.process_group)
    assert ours.keys() == {name for own in everyones for name in own}
    for name, actual in ours.items():
        terms = [own.get(name, torch.zeros_like(actual, device="cpu")) for own in everyones]
        assert_average(actual, terms, None if name in wide else recipe)
        for theirs in copies[name]:
            assert_same(actual, theirs)


def train(model, steps, recipe=BLOCK, wide=VECTORS, set_to_none=True):
    for step in range(steps):
        model.zero_grad(set_to_none)
        everyones = drawn(model, model.process_group.size(), step)
        backward(model, everyones)
        check(model, everyones, recipe, wide)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        (Recipe("row"), torch.float32),
        (Recipe("tile", pow2=True), torch.bfloat16),
        (Recipe("mx"), torch.float16),
        (Recipe("block", E5M2), torch.bfloat16),
    ],
    ids=lambda value: getattr(value, "scaling", ""),
)
def test_recipes_equal_the_oracle(group, device, recipe, dtype):
    model = wrap(group, device, Bag().to(dtype))
    fp8comm.ddp.enable(model, grads=recipe)
    train(model, 1, recipe)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=lambda options: "".join(options),
)
def test_rebuilt_buckets(group, device, options):
    model = wrap(group, device, **SMALL_BUCKETS, **options)
    fp8comm.ddp.enable(model)
    train(model, 3, set_to_none=False)
    assert len(model.reducer._get_zeros_like_grad_buckets()) > 2


@pytest.mark.ranks(2, backends=["gloo"])
def test_on_gloo(group):
    model = wrap(group, "cpu", **SMALL_BUCKETS)
    fp8comm.ddp.enable(model)
    train(model, 2)


@pytest.mark.ranks(2, backends=["nccl"])
def test_on_nccl(group, gpu):
    model = wrap(group, gpu, **SMALL_BUCKETS)
    fp8comm.ddp.enable(model)
    train(model, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_a_small_gradient_survives_beside_a_large_one(group, device, scaling):
    model = wrap(group, device, Bag({"large": (10, 20), "small": (7, 8)}))
    fp8comm.ddp.enable(model, grads=scaling)
    own = {"large": torch.ones(10, 20), "small": torch.full((7, 8), 1e-6)}
    with counted(group) as added:
        backward(model, [own, own])
    # The ranks first compare what they have accumulated.
    assert added["collectives"] == 1 + 2
    for name, actual in gradients(model).items():
        torch.testing.assert_close(actual.cpu(), own[name], rtol=1e-6, atol=0)


@pytest.mark.ranks(2)
def test_about_half_the_bytes_of_bf16(group, device):
    model = wrap(group, device, Bag({"weight": (256, 512)}).bfloat16())
    fp8comm.ddp.enable(model)
    with counted(group) as added:
        train(model, 1)
    assert added["original_bytes"] == 256 * 512 * 2
    assert 0.5 < added["wire_bytes"] / added["original_bytes"] < 0.52


@pytest.mark.ranks(2)
def test_what_stays_wide_is_counted(group, device):
    module = Bag(SHAPES | {"tiny": (1, 1), "empty": (0, 3), "precise": (4, 50)})
    module.precise.data = module.precise.data.double()
    module.alias = module.stack
    model = wrap(group, device, module)
    fp8comm.ddp.enable(model, exempt=["ali*", "gain"])
    everyones = drawn(model, 2)
    with fallbacks(group) as added:
        backward(model, everyones)
    assert added == {"exempt": 2, "vector": 1, "no_gain": 1, "dtype": 1}
    assert_same(model.module.precise.grad, sum(own.pop("precise") / 2 for own in everyones))
    model.module.precise.grad = model.module.empty.grad = None
    for own in everyones:
        del own["empty"]
    check(model, everyones, wide=(*VECTORS, "stack", "tiny"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exempt", [[], ["weight"]], ids=["dtype", "exempt"])
def test_complex_gradients_are_averaged_whole(group, device, exempt):
    """Their bucket is a real view, and so looks like one of fp32 gradients."""
    module = Bag({})
    module.weight = nn.Parameter(torch.zeros(4, 50, dtype=torch.complex64))
    module.forward = lambda x: (torch.view_as_real(module.weight) * x).sum()
    model = wrap(group, device, module)
    fp8comm.ddp.enable(model, exempt=exempt)
    terms = [noise(4, 50, 2, dtype=torch.float32, seed=rank) for rank in range(2)]
    model(terms[group.rank()].to(device)).backward()
    assert_average(torch.view_as_real(module.weight.grad), terms, None)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", WIDE)
def test_an_exempt_bucket_is_not_compressed(group, device, dtype):
    model = wrap(group, device, Bag({"weight": (40, 50)}).to(dtype))
    fp8comm.ddp.enable(model, grads="block", exempt=["weight"])
    everyones = drawn(model, 3)
    with fp8comm.compress(group=group, min_bytes=0):
        backward(model, everyones)
    check(model, everyones, wide=["weight"])


@pytest.mark.ranks(3)
def test_the_last_call_wins_and_none_has_the_bits_of_stock_ddp(group, device):
    model, stock = wrap(group, device), wrap(group, device)
    fp8comm.ddp.enable(model, grads="mx", exempt=["first"])
    fp8comm.ddp.enable(model, grads=None)
    everyones = drawn(model, 3)
    with counted(group) as added, fallbacks(group) as wide:
        backward(model, everyones)
    backward(stock, everyones)
    for name, expected in gradients(stock).items():
        assert_same(gradients(model)[name], expected)
    assert (added["collectives"], wide) == (0, {})
    fp8comm.ddp.enable(model, exempt=["tall"])
    train(model, 1, wide=(*VECTORS, "tall"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["block", "row"])
def test_channels_last_forms_groups_in_memory_order(group, device, scaling):
    module = Bag({"kernel": (6, 20, 3, 3)}).to(memory_format=torch.channels_last)
    model = wrap(group, device, module)
    fp8comm.ddp.enable(model, grads=scaling)
    everyones = drawn(model, 2)
    backward(model, everyones)
    terms = [own["kernel"].permute(0, 2, 3, 1) for own in everyones]
    assert_average(module.kernel.grad.permute(0, 2, 3, 1), terms, Recipe(scaling))


@pytest.mark.ranks(2)
def test_no_sync_quantizes_the_accumulated_gradient_once(group, device):
    model = wrap(group, device)
    fp8comm.ddp.enable(model)
    early, late = drawn(model, 2, 0), drawn(model, 2, 1)
    with counted(group) as added, model.no_sync():
        backward(model, early)
    backward(model, late)
    check(model, [{n: a[n] + b[n] for n in a} for a, b in zip(early, late, strict=True)])
    assert added["collectives"] == 0


def accumulated(model, count, syncs=lambda step: True, edit=lambda model: None):
    for step in range(count):
        with contextlib.nullcontext() if syncs(step) else model.no_sync():
            backward(model, drawn(model, model.process_group.size(), step))
        edit(model)
    return gradients(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("options", "every"),
    [({}, 1), ({"gradient_as_bucket_view": True}, 1), ({"static_graph": True}, 1), ({}, 2)],
    ids=["plain", "views", "static", "every other"],
)
def test_the_error_does_not_grow_with_the_micro_batches(group, device, options, every):
    def bag():
        shapes = {"first": (40, 50), "bias": (77,), "kernel": (6, 20, 3, 3)}
        module = Bag(shapes)
        module.kernel.data = module.kernel.data.to(memory_format=torch.channels_last)
        return wrap(group, device, module, **SMALL_BUCKETS, **options)

    model = bag()
    fp8comm.ddp.enable(model)
    with counted(group) as added:
        ours = accumulated(model, 64, lambda step: step % every == every - 1)
    copies = from_every_rank(ours, group)
    steps = [drawn(model, 2, step) for step in range(64)]
    for name, actual in ours.items():
        expected = sum(own[name].double() for everyones in steps for own in everyones) / 2
        assert (actual.cpu() - expected).norm() < 0.05 * expected.norm()
        assert_same(*copies[name])
    assert added["wire_bytes"] < 0.35 * added["original_bytes"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("spike", [1000.0, math.inf])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_sum_that_was_zeroed_leaves_no_trace(group, device, spike, set_to_none):
    """As for a discriminator, to which the generator's backward adds under no_sync."""
    model = wrap(group, device)
    fp8comm.ddp.enable(model)
    backward(model, drawn(model, 2), lambda loss: loss * spike)
    with model.no_sync():
        backward(model, drawn(model, 2))
    train(model, 1, set_to_none=set_to_none)


def through_data(model):
    model.module.first.grad.data.add_(model.process_group.rank())


def to_opposites(model):
    model.module.first.grad.fill_(1 - 2 * model.process_group.rank())


def dropped_on_one_rank(model):
    if model.process_group.rank() == 1:
        model.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", [through_data, to_opposites, dropped_on_one_rank])
def test_gradients_that_ranks_edit_apart_are_still_averaged(group, device, edit):
    ours, stock = wrap(group, device), wrap(group, device)
    fp8comm.ddp.enable(ours)
    for model in (ours, stock):
        accumulated(model, 2, edit=edit)
        backward(model, drawn(model, 2, 2))
    copies = from_every_rank(gradients(ours), group)
    for name, expected in gradients(stock).items():
        assert (gradients(ours)[name] - expected).norm() <= 0.06 * expected.norm()
        assert_same(*copies[name])


@pytest.mark.ranks(2)
def test_unused_parameters(group, device):
    model = wrap(group, device, find_unused_parameters=True, **SMALL_BUCKETS)
    fp8comm.ddp.enable(model)
    for step, unused in enumerate(["first", "tall"]):
        model.zero_grad()
        everyones = drawn(model, 2, step)
        del everyones[0]["stack"], everyones[1]["stack"], everyones[step][unused]
        backward(model, everyones)
        check(model, everyones)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_all", [True, False], ids=["world", "active"])
@pytest.mark.parametrize("recipe", [BLOCK, None], ids=["block", "none"])
def test_join(group, device, by_all, recipe):
    model = wrap(group, device, **SMALL_BUCKETS)
    fp8comm.ddp.enable(model)
    fp8comm.ddp.enable(model, grads=recipe)
    results = []
    with model.join(divide_by_initial_world_size=by_all):
        for step in range(1 + group.rank()):
            model.zero_grad()
            backward(model, drawn(model, 2, step))
            results.append(gradients(model))
    for step, result in enumerate(results):
        for name, actual in result.items():
            terms = [own[name] for own in drawn(model, 2, step)]
            if step:
                terms[0] = torch.zeros_like(terms[0])
            factor = 2 if step and not by_all else 1
            assert_average(actual, terms, None if name in VECTORS else recipe, factor)


@pytest.mark.ranks(2, backends=["gloo"])
def test_sparse_gradients_stay_as_they_are(group):
    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(10, 64, sparse=True), nn.Linear(64, 8, bias=False))

    model, stock = wrap(group, "cpu", layers()), wrap(group, "cpu", layers())
    fp8comm.ddp.enable(model)
    with fallbacks(group) as wide, counted(group) as added:
        for each in (model, stock):
            each(torch.tensor([1, 2 + group.rank()])).square().sum().backward()
    ours, theirs = (each.module[0].weight.grad for each in (model, stock))
    assert ours.is_sparse
    assert_same(ours.to_dense(), theirs.to_dense())
    assert (wide, added["collectives"]) == ({"sparse": 1}, 1 + 2)


@pytest.mark.ranks(2)
def test_a_gradient_scaler_skips_on_every_rank(group, device):
    model = wrap(group, device)
    fp8comm.ddp.enable(model)
    optimizer = fp8comm.optim.AdamW(model.parameters())
    scaler, moved = torch.amp.GradScaler(device, init_scale=4.0), []
    for poison in (math.inf, 1.0):
        optimizer.zero_grad()
        everyones = drawn(model, 2)
        everyones[1]["first"][3, 4] = poison
        backward(model, everyones, scaler.scale)
        scaler.step(optimizer)
        scaler.update()
        moved.append(bool(model.module.tall.any()))
    assert (moved, scaler.get_scale()) == ([False, True], 2.0)
    check(model, everyones)


@pytest.mark.ranks(2)
def test_a_compiled_wrapper(group, device):
    model = wrap(group, device)
    compiled = torch.compile(model, backend="aot_eager")
    fp8comm.ddp.enable(compiled, exempt=["tall"])
    train(compiled, 2, wide=(*VECTORS, "tall"))


@pytest.mark.ranks(2)
def test_the_reduction_runs_beside_backward(group, gpu):
    model = wrap(group, gpu, Bag({"weight": (64, 128)}), gradient_as_bucket_view=True)
    fp8comm.ddp.enable(model)
    train(model, 2)
    [(hook, state)] = model._comm_hooks
    [side] = state._streams.values()
    [bucket] = model.reducer._get_zeros_like_grad_buckets()
    terms = [noise(64 * 128, dtype=torch.float32, seed=rank) for rank in range(2)]
    own = terms[group.rank()].to(gpu)

    # The side stream must wait for the gradient, which is written late.
    stall(gpu, 50)
    bucket.buffer().copy_(own)
    assert_average(hook(state, bucket).wait(), terms, BLOCK)

    # Backward must not wait for the side stream until it waits for the future.
    bucket.buffer().copy_(own)
    with torch.cuda.stream(side):
        stall(gpu, 500)
    future = hook(state, bucket)
    torch.cuda.current_stream().synchronize()
    was_running = not side.query()
    assert_average(future.wait(), terms, BLOCK)
    assert was_running


@pytest.mark.ranks(4)
def test_a_copy_starts_without_fp8_and_the_wrapper_is_not_kept_alive(group):
    model = wrap(group, "cpu")
    fp8comm.ddp.enable(model)
    train(model, 1)
    torch.save(model, io.BytesIO())
    twin, watcher = copy.deepcopy(model), weakref.ref(model)
    del model
    gc.collect()
    fp8comm.ddp.enable(twin, grads="mx")
    train(twin, 1, Recipe("mx"))
    assert watcher() is None


@pytest.mark.ranks(2)
def test_a_refused_call_changes_nothing(group):
    model, hooked, builtin = (wrap(group, "cpu") for _ in range(3))
    fp8comm.ddp.enable(model, grads="row")
    hooked.register_comm_hook(group, allreduce_hook)
    builtin._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    bag = Bag()
    delayed = wrap(
        group,
        "cpu",
        bag,
        delay_all_reduce_named_params=[("tall", bag.tall)],
        param_to_hook_all_reduce=bag.first,
    )
    bag = Bag()
    DDP._set_params_and_buffers_to_ignore_for_model(bag, ["tall"])
    for given, arguments, error, message in [
        ("model", {}, TypeError, "model is a str"),
        (model.module, {}, ValueError, "a Bag, has no DistributedDataParallel"),
        (model, {"grads": 8}, TypeError, "grads is 8"),
        (model, {"grads": "blok"}, ValueError, "grads: .*blok"),
        (model, {"exempt": "first"}, TypeError, "exempt is the string"),
        (model, {"exempt": ["module.first"]}, ValueError, "matches no parameter"),
        (wrap(group, "cpu", bag), {"exempt": ["tall"]}, ValueError, "matches no parameter"),
        (nn.ModuleList([model, hooked]), {}, ValueError, "hook allreduce_hook"),
        (builtin, {}, ValueError, "hook .*FP16_COMPRESS"),
        (delayed, {}, ValueError, "delay_all_reduce_named_params"),
    ]:
        with pytest.raises(error, match=f"ddp.enable: .*{message}"):
            fp8comm.ddp.enable(given, **arguments)
    fp8comm.ddp.enable(hooked, grads=None)
    train(model, 1, Recipe("row"))

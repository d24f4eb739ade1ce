"""Training steps in CUDA graphs, each beside a twin that runs eagerly."""

import contextlib
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fp8comm
import wrappings
from clients import local
from fsdp_models import Net, initialized, line
from fsdp_pair import BF16, SGD
from graphs import DDP_WARM_UP, captured, on_a_side_stream, stream_for_ddp
from kept_reference import Gated, kept, require_blockwise
from samples import afresh, assert_all_same, noise

ON_TWO = pytest.mark.ranks(2, backends=["nccl"])
BLOCK = {"weights": "block", "grads": "block"}


def assert_same_and_finite(found, expected):
    assert_all_same(found, expected)
    assert all(tensor.isfinite().all() for tensor in expected)


def ddp(group, device, **options):
    net = wrappings.network(device)
    return DistributedDataParallel(net, process_group=group, bucket_cap_mb=0.1, **options)


def in_bf16(group, device, convert=lambda net: net):
    """Its blocks have whole tiles."""
    net = convert(initialized(Net(hidden=128, inner=256)).to(device))
    for unit in (*net.blocks, net):
        fully_shard(unit, mesh=line(group, device), mp_policy=BF16)
    return net


def with_torchao(group, device):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The real matmuls need more tokens.
    config = Float8LinearConfig(emulate=True)
    convert = partial(convert_to_float8_training, module_filter_fn=lambda _, name: "." in name)
    return in_bf16(group, device, partial(convert, config=config))


def one_long_unit(group, device):
    """Its lists do not fit in the arguments of a kernel."""
    return fully_shard(initialized(Net(depth=24)).to(device), mesh=line(group, device))


def prefetching(group, device):
    net = wrappings.fsdp(group, device)
    net.set_modules_to_forward_prefetch(list(net.blocks))
    net.set_modules_to_backward_prefetch(list(net.blocks)[::-1])
    return net


def on_the_current_stream(group, device):
    net = wrappings.fsdp(group, device)
    net._set_unshard_async_op(True)
    return net


class Run:
    def __init__(self, wrap, group, device, settings, **arguments):
        """arguments: further ones for the model's forward."""
        self.model, self.rank, self.arguments = wrap(group, device), group.rank(), arguments
        fp8comm.enable(self.model, **settings)
        self.optimizer = SGD(self.model.parameters(), lr=2**-10)
        self.batch = wrappings.batch(group, device)
        self.warm_up = 1 if isinstance(self.model, FSDPModule) else DDP_WARM_UP

    def load(self, seed):
        for tensor, values in zip(
            self.batch, Net(depth=0).batch(4 * seed + self.rank), strict=True
        ):
            tensor.copy_(values)

    def add_gradients(self):
        loss = self.model(*self.batch, **self.arguments)
        loss.backward()
        return loss.detach()

    def new_gradients(self):
        self.model.zero_grad()
        return self.add_gradients()

    def gradients(self):
        return [local(p.grad) for p in self.model.parameters() if p.grad is not None]

    def train(self, steps, backward):
        """Each loss and gradient. The weights change so much that an earlier scale would show."""
        seen = []
        for step in steps:
            self.load(step)
            seen += [backward().clone(), *self.gradients()]
            self.optimizer.step()
            for parameter in self.model.parameters():
                parameter.detach().mul_(1 / 3 if step % 2 else 3)
        return seen

    @contextlib.contextmanager
    def captured(self, call):
        """Yields a function that replays `call`."""
        before = fp8comm.stats()
        stream = None if isinstance(self.model, FSDPModule) else stream_for_ddp()
        with captured(call, self.warm_up, stream) as (graph, loss):
            after = fp8comm.stats()
            yield lambda: graph.replay() or loss
        sent, original = (after[key] - before[key] for key in ("wire_bytes", "original_bytes"))
        assert sent < 0.8 * original


def compare(wrap, group, device, replays, settings, **arguments):
    with on_a_side_stream():
        eager, run = (Run(wrap, group, device, settings, **arguments) for _ in range(2))
        expected = eager.train(range(replays + 1), eager.new_gradients)
        with run.captured(run.new_gradients) as replay:
            found = run.train(range(replays), replay)
        found += run.train([replays], run.new_gradients)
    assert_same_and_finite(found, expected)


@ON_TWO
@pytest.mark.parametrize("wrap", [wrappings.fsdp, ddp], ids=["fsdp", "ddp"])
def test_twenty_replays_have_the_bits_of_eager_steps(group, gpu, wrap):
    compare(wrap, group, gpu, 20, {})


@pytest.mark.ranks(4)
def test_twenty_replays_of_hsdp(group, gpu):
    compare(wrappings.hsdp, group, gpu, 20, {})


@pytest.fixture
def _blockwise(gpu):
    require_blockwise(gpu)


@ON_TWO
@pytest.mark.usefixtures("_blockwise")
def test_twenty_replays_with_keep_fp8(group, gpu):
    compare(in_bf16, group, gpu, 20, {"keep_fp8": True})


VARIANTS = {
    "tensor": (wrappings.fsdp, {"weights": "tensor", "grads": "tensor"}, {}),
    "narrow": (in_bf16, {"weights": "fp6", "grads": "fp4"}, {}),
    "long": (one_long_unit, BLOCK, {}),
    "unused prefetch": (prefetching, BLOCK, {"skip": 1}),
    "current stream": (on_the_current_stream, BLOCK, {}),
    "checkpoint": (
        wrappings.fsdp,
        BLOCK,
        {"call": partial(checkpoint, use_reentrant=False, preserve_rng_state=False)},
    ),
    "replicate": (wrappings.fsdp_replicated, BLOCK, {}),
    "bucket views": (partial(ddp, gradient_as_bucket_view=True), BLOCK, {}),
}


@ON_TWO
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_recipes_and_schedules(group, gpu, variant):
    wrap, settings, arguments = VARIANTS[variant]
    compare(wrap, group, gpu, 2, settings, **arguments)


@ON_TWO
def test_a_graph_does_without_peer_memory(group, gpu):
    with afresh(group, FP8COMM_TRANSPORT="peer"):
        compare(wrappings.fsdp, group, gpu, 2, BLOCK)


@pytest.fixture(params=["keep_fp8", "torchao"])
def scales_of(request, gpu):
    if request.param == "torchao":
        pytest.importorskip("torchao")
    else:
        require_blockwise(gpu)
    return request.param


@ON_TWO
def test_exact_frees_no_scale_that_a_graph_writes(group, gpu, scales_of):
    wrap, settings = (with_torchao, {}) if scales_of == "torchao" else (in_bf16, {"keep_fp8": True})
    with on_a_side_stream():
        eager, run = (Run(wrap, group, gpu, settings) for _ in range(2))
        expected = eager.train(range(4), eager.new_gradients)
        with run.captured(run.new_gradients) as replay:
            found = run.train([0], replay)
            with fp8comm.exact(run.model), torch.no_grad():
                run.model(*run.batch)
            # They take every small block that is free.
            others, reserved = [], torch.cuda.memory_reserved()
            while torch.cuda.memory_reserved() == reserved:
                others.append(torch.full((128,), 7.0, device=gpu))
            found += run.train([1], replay)
        # Now the capture is the first to gather with these hooks.
        run.warm_up = 0
        with run.captured(run.new_gradients) as replay:
            found += run.train([2, 3], replay)
    assert_same_and_finite(found, expected)
    assert (torch.stack(others) == 7).all()


@ON_TWO
@pytest.mark.parametrize("wrap", [wrappings.fsdp, ddp], ids=["fsdp", "ddp"])
def test_one_graph_holds_three_micro_batches_and_the_update(group, gpu, wrap):
    def step(run):
        model = run.model
        run.new_gradients()
        if isinstance(model, FSDPModule):
            model.set_requires_gradient_sync(False)
            run.add_gradients()
            model.set_requires_gradient_sync(True)
        else:
            with model.no_sync():
                run.add_gradients()
        loss = run.add_gradients()
        run.optimizer.step()
        return loss

    with on_a_side_stream():
        eager, run = (Run(wrap, group, gpu, BLOCK) for _ in range(2))
        # Each of these steps counts twice among DDP's first.
        run.warm_up = (run.warm_up + 1) // 2
        for _ in range(run.warm_up):
            step(eager)
        expected = eager.train(range(2), partial(step, eager))
        with run.captured(partial(step, run)) as replay:
            found = run.train(range(2), replay)
    assert_same_and_finite(found, expected)


def zero(run):
    run.model.zero_grad(set_to_none=False)


def to_opposites(run):
    """The ranks' gradients then have equal norms."""
    for parameter in run.model.parameters():
        parameter.grad.mul_(1 - 2 * run.rank)


def accumulate(run, backward):
    seen = []
    for step, edit in enumerate([zero, None, to_opposites, None]):
        if edit:
            edit(run)
        run.load(step)
        seen += [backward().clone(), *run.gradients()]
    return seen


@ON_TWO
@pytest.mark.parametrize("wrap", [wrappings.fsdp, ddp], ids=["fsdp", "ddp"])
@pytest.mark.parametrize("is_zeroed", [False, True], ids=["on a sum", "on zeros"])
def test_replays_accumulate_as_eager_steps_do(group, gpu, wrap, is_zeroed):
    with on_a_side_stream():
        eager, run = (Run(wrap, group, gpu, BLOCK) for _ in range(2))
        eager.add_gradients()
        expected = accumulate(eager, eager.add_gradients)
        for _ in range(run.warm_up):
            run.new_gradients()
        run.warm_up = 0
        if is_zeroed:
            zero(run)
        with run.captured(run.add_gradients) as replay:
            found = accumulate(run, replay)
    assert_same_and_finite(found, expected)


@pytest.mark.ranks(2)
def test_ddp_needs_no_version_to_accumulate_in_a_capture(group):
    """It needs no GPU, since each backward only seems to be in a capture of its own."""
    eager, run = (Run(ddp, group, "cpu", BLOCK) for _ in range(2))
    eager.add_gradients()
    expected = accumulate(eager, eager.add_gradients)
    with mock.patch.object(fp8comm._C, "capture_id", side_effect=itertools.count()):
        run.add_gradients()
        found = accumulate(run, run.add_gradients)
    assert_same_and_finite(found, expected)


@ON_TWO
@pytest.mark.usefixtures("_blockwise")
def test_a_graph_takes_no_cast_from_outside_it(group, gpu):
    """The layers of an unsharded unit share the cast of an input whose version is unchanged."""
    model, x = kept(nn.Sequential(Gated()), group, gpu), noise(128, 128).to(gpu)
    gate, up = (partial(layer, x) for layer in (model[0].gate, model[0].up))
    with on_a_side_stream():
        model.unshard()
        stream = torch.cuda.current_stream()
        with captured(gate, 1, stream) as first, captured(up, 0, stream) as second:
            found, expected = [], []
            for seed, (layer, (graph, output)) in enumerate([(up, second), (gate, first)], 1):
                x.copy_(noise(128, 128, seed=seed))
                graph.replay()
                found.append(output.detach().clone())
                expected.append(layer())
    assert_same_and_finite(found, expected)

"""Collectives in CUDA graphs: one eager call, a capture, then replays with new inputs."""

import pytest
import torch

import fp8comm
from fp8comm import Recipe
from graphs import captured
from reference import over_the_wire, slice_sum
from samples import afresh, assert_quantized, assert_same, counted, noise, pattern

BLOCK, TENSOR = Recipe(), Recipe("tensor")


def call_each(x, group, async_op):
    options = {"group": group, "async_op": async_op}
    calls = [
        fp8comm.all_gather(x, "tensor", **options),
        fp8comm.all_gather(x, keep_fp8=True, **options),
        fp8comm.all_to_all(x, **options),
        fp8comm.reduce_scatter(x, **options),
        fp8comm.all_reduce(x.clone(), **options),
        fp8comm.broadcast(x.clone(), 1, **options),
    ]
    if not async_op:
        return calls
    for _, work in calls:
        work.wait()
    return [result for result, _ in calls]


@pytest.mark.ranks(2, backends=["fp8", "nccl"])
@pytest.mark.parametrize("async_op", [False, True], ids=["sync", "async"])
def test_replays_follow_their_inputs(group, gpu, async_op):
    rank, x = group.rank(), pattern(8, 256).to(gpu)
    rounds = [[noise(8, 256, seed=2 * i + r) * 4**-i for r in range(2)] for i in range(3)]
    outcomes = []
    with captured(lambda: call_each(x, group, async_op)) as (graph, results):
        for inputs in rounds:
            x.copy_(inputs[rank])
            graph.replay()
            # An eager call between replays must not disturb them.
            eager = fp8comm.all_reduce(x.clone(), group=group)
            kept = results[1]
            kept = fp8comm.ScaledTensor(kept.data.cpu(), kept.scale.cpu(), kept.recipe)
            outcomes.append([eager, kept, *(t.cpu() for t in (results[0], *results[2:]))])
    for inputs, outcome in zip(rounds, outcomes, strict=True):
        eager, kept, gathered, routed, scattered, total, shared = outcome
        whole, mine = torch.cat(inputs), [part.chunk(2)[rank] for part in inputs]
        assert_quantized(kept, whole, BLOCK)
        assert_same(gathered, over_the_wire(whole, TENSOR, x.dtype))
        assert_same(routed, over_the_wire(torch.cat(mine), BLOCK, x.dtype))
        assert_same(scattered, slice_sum(mine, rank, BLOCK).to(x.dtype))
        assert_same(total, eager)
        assert_same(shared, inputs[1] if rank == 1 else over_the_wire(inputs[1], BLOCK, x.dtype))


def test_casts_follow_their_inputs(gpu):
    x = pattern(8, 256).to(gpu)

    def call():
        scaled = fp8comm.cat([fp8comm.quantize(x), fp8comm.quantize(x * 2)])
        return scaled.dequantize(), fp8comm.fill_empty_(x.clone())

    with captured(call) as (graph, (joined, filled)):
        for seed in range(2):
            values = noise(8, 256, seed=seed)
            x.copy_(values)
            graph.replay()
            assert_same(joined, over_the_wire(torch.cat([values, values * 2]), BLOCK, x.dtype))
            assert filled.isnan().all()


@pytest.mark.ranks(2)
def test_each_replay_draws_from_the_generator(group, gpu):
    """With 448 in its group, a 17 lies halfway between the codes 16 and 18."""
    x = torch.tensor([448.0, 17.0], device=gpu).repeat(2000, 1)
    recipe, draws = Recipe(stochastic=True), []

    def call():
        local = fp8comm.quantize(x, recipe).dequantize(x.dtype)
        return local, fp8comm.all_gather(x, recipe, group=group)

    with captured(call) as (graph, results):
        state = torch.cuda.get_rng_state()
        for restores in (False, False, True):
            if restores:
                torch.cuda.set_rng_state(state)
            graph.replay()
            draws.append([result[:, 1].cpu() for result in results])
    for first, second, restored in zip(*draws, strict=True):
        assert torch.equal(first, restored)
        assert not torch.equal(first, second)
        for drawn in (first, second):
            assert set(drawn.tolist()) == {16, 18}
            assert drawn.mean().item() == pytest.approx(17, abs=0.15)


@pytest.mark.ranks(2)
def test_a_capture_counts_once_and_cannot_be_polled(group, gpu):
    x = pattern(4, 256).to(gpu)

    def call():
        result, work = fp8comm.all_gather(x, group=group, async_op=True)
        work.wait()
        return result, work

    with counted(group) as added, captured(call) as (graph, (result, work)):
        for _ in range(3):
            graph.replay()
        assert_same(result, pattern(4, 256).repeat(2, 1))
    assert added["collectives"] == 2, "the eager call and the capture"
    with pytest.raises(NotImplementedError, match="a CUDA graph captured"):
        work.is_completed()


def assert_capture_is_refused(group, x):
    fp8comm.all_gather(x, group=group)
    graph = torch.cuda.CUDAGraph()
    with counted(group) as added, torch.cuda.graph(graph):
        # An empty graph is a warning.
        x.neg()
        with pytest.raises(NotImplementedError, match="capturing a CUDA graph"):
            fp8comm.all_gather(x, group=group)
    graph.reset()
    assert_same(fp8comm.all_gather(x, group=group), x.repeat(2, 1))
    assert added["collectives"] == 0


@pytest.mark.ranks(2, backends=["gloo"])
def test_gloo_cannot_be_captured(group, gpu):
    assert_capture_is_refused(group, pattern(4, 256).to(gpu))


@pytest.mark.ranks(2)
def test_checked_calls_cannot_be_captured(group, gpu):
    with afresh(group, FP8COMM_CHECK="1"):
        assert_capture_is_refused(group, pattern(4, 256).to(gpu))

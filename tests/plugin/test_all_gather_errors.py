from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import Recipe
from samples import E4M3, E5M2, assert_refused, assert_same, pattern, shard, temporary


@pytest.mark.ranks(2)
def test_a_refusal_sends_nothing_and_spares_the_group(group, device):
    x = shard(pattern(8, 16), group, device)
    refusals = [
        (x.long(), {}, TypeError, "dtype of x is torch.int64"),
        ([x], {}, TypeError, "x is a list"),
        (x.clone().requires_grad_(), {"keep_fp8": True}, ValueError, "x requires grad"),
        (x[0, 0], {}, ValueError, "x has 0 dimensions"),
        (x, {"dim": 2}, ValueError, "dim is 2, but x has 2 dimensions"),
        (x, {"dim": None}, TypeError, "dim is None"),
        (x, {"sizes": []}, ValueError, "takes 2 lengths"),
        (x, {"sizes": [4, 4, 4]}, ValueError, "takes 2 lengths"),
        (x, {"sizes": [4, -4]}, ValueError, "at least 0"),
        (x, {"sizes": [4.0, 4.0]}, TypeError, "a list of ints"),
        (x, {"sizes": [3, 5]}, ValueError, rf"shape \[4, 16\], but rank {group.rank()}'s part"),
        (x, {"out_dtype": E4M3}, TypeError, "out_dtype is torch.float8_e4m3fn"),
        (x, {"out_dtype": torch.half, "keep_fp8": True}, ValueError, "with keep_fp8 it takes None"),
        (x, {"recipe": 128}, TypeError, "recipe is 128"),
        (x[0], {"recipe": "tile"}, ValueError, "two dimensions"),
        (x.to(E4M3), {"keep_fp8": True}, ValueError, "without scales"),
        (x.to(E4M3), {"out_dtype": torch.half}, ValueError, "without scales"),
        (fp8comm.quantize(x, "tensor"), {"keep_fp8": True}, ValueError, "do not line up"),
        (fp8comm.quantize(x), {"keep_fp8": True, "dim": 1}, ValueError, "do not line up"),
        (x, {"group": "fp8"}, TypeError, "group is a str"),
    ]
    assert_refused(fp8comm.all_gather, refusals, group)
    assert_same(fp8comm.all_gather(x, group=group), pattern(8, 16))


@pytest.mark.ranks(4)
def test_a_rank_outside_the_group(group):
    alone = dist.new_group([0])
    with temporary(alone) as member:
        if member is None:
            with pytest.raises(ValueError, match=f"rank {group.rank()} is not a member of group"):
                fp8comm.all_gather(torch.ones(4), group=alone)


def gather_and_finish(x, recipe, group):
    _, work = fp8comm.all_gather(x, recipe, group=group, async_op=True)
    if x.is_cuda:
        torch.cuda.synchronize()
    work.wait()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("shape", "recipe", "field"),
    [
        ((2, 256), Recipe(dtype=E5M2), "dtype"),
        ((2, 256), Recipe("mx"), "scaling"),
        ((4, 128), Recipe(), "shape"),
    ],
)
def test_ranks_that_disagree(group, device, shape, recipe, field):
    with temporary(dist.new_group([0, 1])) as pair:
        if pair is None:
            return
        rank = pair.rank()
        if rank == 0:
            shape, recipe = (2, 256), Recipe()
        message = f"all_gather #.*rank {rank} and rank {1 - rank} differ in .*{field}"
        # The second call finds that the group has failed for good.
        for _ in range(2):
            with pytest.raises(dist.DistBackendError, match=message):
                gather_and_finish(torch.ones(shape, device=device), recipe, pair)


@pytest.mark.ranks(4)
def test_a_rank_that_never_comes(group):
    with temporary(dist.new_group([0, 1])) as pair:
        if group.rank() < 2:
            # On a machine with a GPU, Gloo connects at its first use.
            dist.all_reduce(torch.ones(1), group=pair)
        if group.rank() == 0:
            pair.set_timeout(timedelta(milliseconds=200))
            with pytest.raises(dist.DistBackendError, match=r"all_gather #.*Timed out"):
                fp8comm.all_gather(torch.ones(4), group=pair)
        dist.barrier()

"""A resumed run starts with DDP's first buckets, where an unbroken one has its rebuilt ones."""

import pytest
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from samples import assert_all_same
from wrappings import network, step


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("grads", ["auto", "row"])
@pytest.mark.parametrize("bucket_cap_mb", [25, 0.1])
def test_the_buckets_do_not_change_a_rounding(group, device, grads, bucket_cap_mb):
    model = DistributedDataParallel(
        network(device), process_group=group, bucket_cap_mb=bucket_cap_mb
    )
    fp8comm.ddp.enable(model, grads=grads)
    first, second = step(model, group, device), step(model, group, device)
    assert model._has_rebuilt_buckets
    assert_all_same(second, first)

"""Each kind of data parallelism around one tiny model, and what a step of it gives."""

from torch.distributed._composable.replicate import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from clients import local
from fsdp_models import Net, grid, initialized, line


def network(device="cpu"):
    return initialized(Net()).to(device)


def _each_unit(wrap, net, mesh):
    for block in net.blocks:
        wrap(block, mesh=mesh)
    return wrap(net, mesh=mesh)


def fsdp(group, device="cpu"):
    return _each_unit(fully_shard, network(device), line(group, device))


def hsdp(group, device="cpu"):
    return _each_unit(fully_shard, network(device), grid(device, 2, 2))


def fsdp_replicated(group, device="cpu"):
    return _each_unit(replicate_with_fsdp, network(device), line(group, device))


def ddp(group, device="cpu"):
    return DistributedDataParallel(network(device), process_group=group)


def replicated(group, device="cpu"):
    return replicate(network(device), process_group=group)


def without_a_root(group, device="cpu"):
    """Each unit is a root of its own, the head included."""
    net = network(device)
    for part in (net.embedding, *net.blocks, net.head):
        fully_shard(part, mesh=line(group, device))
    return net


def mixed(group, device="cpu"):
    """Sharded blocks in a replicated model."""
    net = network(device)
    for block in net.blocks:
        fully_shard(block, mesh=line(group, device))
    return replicate(net, process_group=group)


def batch(group, device="cpu"):
    return [tensor.to(device) for tensor in Net(depth=0).batch(group.rank())]


def step(model, group, device="cpu"):
    """The loss, and this rank's part of each gradient."""
    model.zero_grad()
    loss = model(*batch(group, device))
    loss.backward()
    return [loss.detach(), *(local(parameter.grad) for parameter in model.parameters())]


def changed(model, actual, exact):
    """The names, and "loss", under which two results of step() differ."""
    names = ["loss", *(name.removeprefix("module.") for name, _ in model.named_parameters())]
    return {n for n, a, b in zip(names, actual, exact, strict=True) if not a.equal(b)}

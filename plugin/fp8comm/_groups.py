"""The core's communicator for each process group."""

from weakref import WeakKeyDictionary

import torch.distributed as dist

from fp8comm import _C

# A communicator holds its group's C++ object but not the Python one, so an entry goes with the key.
communicators: WeakKeyDictionary[dist.ProcessGroup, _C.Communicator] = WeakKeyDictionary()


def resolve(operation: str, group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    given: object = dist.group.WORLD if group is None else group
    if isinstance(given, dist.ProcessGroup):
        return given
    if given is None:
        raise ValueError(f"{operation}: there is no default group; call init_process_group first")
    if given is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"{operation}: rank {dist.get_rank()} is not a member of group")
    raise TypeError(f"{operation}: group is a {type(given).__name__}; it takes a ProcessGroup")


def communicator(group: dist.ProcessGroup) -> _C.Communicator:
    """Collective at a group's first use."""
    found = communicators.get(group)
    if found is None:
        found = communicators[group] = _C.Communicator(group)
    return found

"""What enable logs, and what a step really sends."""

import contextlib
import logging
import re

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


@contextlib.contextmanager
def logged():
    """Yields the list of the messages that a handler on the root logger gets."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.root.addHandler(handler)
    try:
        yield messages
    finally:
        logging.root.removeHandler(handler)


def _numbers(text):
    return [int(n.replace(",", "")) for n in re.findall(r"(?<= )\d+(?:,\d+)*(?![\d.])", text)]


def promised_bytes(message):
    """Those of a step with FP8, and without. None if the first line promises no change."""
    return _numbers(message.splitlines()[0].rpartition(":")[2]) or None


def section(message, title):
    """The first line about one kind of traffic, without its title."""
    return re.search(f"^  {title}:(.*)", message, re.MULTILINE)[1]


def figures(message, title):
    """The count of quantized tensors and the bytes with and without FP8, or else only the bytes."""
    return _numbers(section(message, title))


def unquantized(message):
    """For each kind of traffic and each reason, the count of tensors and the names shown."""
    sections = {}
    for line in message.splitlines():
        if title := re.match(r"  (\S[^:]*):", line):
            reasons = sections[title[1]] = {}
        elif found := re.match(r"    (\d+) .*\((\w+)\): (.*)", line):
            reasons[found[2]] = int(found[1]), found[3].split(", ")
    return sections


class Wire(TorchDispatchMode):
    """Adds up what this rank's calls of c10d must send, whoever makes them."""

    def __init__(self):
        super().__init__()
        self.sent = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if operator.namespace == "c10d":
            group = next(x for x in args if isinstance(x, torch.ScriptObject))
            self.sent += self._bytes(operator.name(), args, dist.ProcessGroup.unbox(group))
        return operator(*args, **kwargs or {})

    @staticmethod
    def _bytes(name, args, group):
        ranks = group.size()
        if "broadcast" in name:
            return args[0][0].nbytes * (ranks - 1) if args[2] == group.rank() else 0
        if "allreduce" in name:
            return 2 * args[0][0].nbytes * (ranks - 1) // ranks
        if "allgather" in name or "all_gather" in name:
            return args[1].nbytes * (ranks - 1)
        if "reduce_scatter" in name:
            return args[0].nbytes * (ranks - 1)
        # fp8comm leaves a rank's own part out of an all-to-all.
        assert "alltoall" in name or "all_to_all" in name, name
        return args[1].nbytes

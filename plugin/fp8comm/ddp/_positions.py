"""Makes a gradient's rounding independent of the bucket that it is in.

Where a tensor does not divide evenly, its position in an all-reduce's list, modulo the ranks,
decides which ranks sum the remainder, and those do not round their own terms. DDP's first step has
other buckets than its later ones, so a resumed run would leave the bits of an unbroken one.
"""

from collections.abc import Sequence

# The list is about as long as the ranks are many, which costs host time in every call.
_MOST_RANKS = 64


def positions(numbers: Sequence[int], ranks: int, *, always: bool) -> list[int]:
    """The lowest distinct positions that equal `numbers` modulo `ranks`.

    always: even among many ranks, which otherwise get the tensors in their order.
    """
    if ranks > _MOST_RANKS and not always:
        return list(range(len(numbers)))
    free, found = list(range(ranks)), []
    for number in numbers:
        found.append(free[number % ranks])
        free[number % ranks] += ranks
    return found

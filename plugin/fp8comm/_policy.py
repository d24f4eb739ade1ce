"""Which parameters of a model stay exact, because of their role in it.

It reads only classes, declared sizes, whole shapes and dtypes. So every rank decides alike, also on
the meta device. _routing.py then applies the rules that depend on the tensor alone.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from fp8comm import _names
from fp8comm._arguments import WIDE
from fp8comm._compat.modules import kernel_size

EXEMPT, SUBCLASS, PINNED, SMALL = "exempt", "subclass", "pinned", "small"

# Parameters that together hold less than this share of the model are not worth rounding.
_NEGLIGIBLE = 0.01
# The methods by which transformers and timm name a model's head, and the attributes that hold
# the count of its outputs.
_HEAD_METHODS = ("get_output_embeddings", "get_classifier")
_OUTPUT_COUNTS = ("vocab_size", "num_labels")
# A last layer with fewer outputs is not taken for a head on its width alone.
_FEWEST_WORDS = 16384


class Role(NamedTuple):
    """What the structure of a model says of one parameter, whatever the user's patterns do."""

    kinds: frozenset[str] = frozenset()
    model_size: int = 0


@dataclass(frozen=True, eq=False)
class Candidate:
    """A parameter, as the whole job sees it."""

    # Each module that holds it, with its name there. There are several if it is tied.
    holders: Sequence[tuple[nn.Module, str]]
    shape: torch.Size
    # The dtype in which its modules compute.
    dtype: torch.dtype
    trainable: bool
    # Whether it is a tensor subclass that only its own code can gather.
    is_subclass: bool = False
    # From an earlier call of enable, which may have seen more of the model. A submodule alone
    # cannot tell that it is the head, or small, or pinned.
    earlier: Role = field(default_factory=Role)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1 and self.dtype in WIDE and self.shape.numel() > 0

    def names(self, paths: _names.Paths) -> list[str]:
        return [
            _names.join(path, name)
            for module, name in self.holders
            for path in paths.get(module, ())
        ]


class Verdict(NamedTuple):
    """Why a parameter's weight and its gradient stay exact, or "" if they are quantized."""

    name: str
    weight: str
    gradient: str
    role: Role


def _linear_shape(module: nn.Module) -> tuple[object, object]:
    """The outputs and inputs that it declares, if it is a linear layer."""
    declared = vars(module)
    # GPT-2's Conv1D has names of its own.
    return (
        declared.get("out_features", declared.get("nf")),
        declared.get("in_features", declared.get("nx")),
    )


def is_operand(module: nn.Module, name: str, shape: torch.Size) -> bool:
    """Whether the module plainly multiplies by it."""
    if isinstance(module, nn.MultiheadAttention):
        return len(shape) == 2
    if (kernel := kernel_size(module)) is not None:
        return name == "weight" and shape[2:] == kernel
    if len(shape) == 2:
        return name == "weight" and _linear_shape(module) in (shape, shape[::-1])
    counts = [n for key, n in vars(module).items() if "expert" in key and isinstance(n, int)]
    # Beside quantized experts, a stack of floats holds their scales.
    is_quantized = any(p.dtype not in WIDE for p in module.parameters(recurse=False))
    return len(shape) == 3 and shape[0] in counts and not is_quantized


def _named_heads(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        for method in _HEAD_METHODS:
            # A pipeline stage keeps the method of a head that it does not have, and another
            # class's method of that name may need arguments.
            with suppress(AttributeError, NotImplementedError, TypeError):
                if isinstance(head := getattr(type(module), method)(module), nn.Module):
                    yield from head.modules()


def _output_counts(modules: Iterable[nn.Module]) -> set[int]:
    """How many words, or classes, the model may predict."""
    counts = []
    for module in modules:
        declared = vars(module)
        counts.append(declared.get("num_embeddings"))
        for name in _OUTPUT_COUNTS:
            counts += [declared.get(name), getattr(declared.get("config"), name, None)]
    return {count for count in counts if isinstance(count, int)}


def _embeddings(modules: Collection[nn.Module], matrices: Sequence[Candidate]) -> set[Candidate]:
    """The embedding tables and the output heads."""
    holders = {module for module in modules if "num_embeddings" in vars(module)}
    holders.update(_named_heads(modules))
    found = {c for c in matrices if any(module in holders for module, _ in c.holders)}

    linears = [module for module in modules if _linear_shape(module)[0] is not None]
    hidden_widths = {_linear_shape(module)[1] for module in linears}
    counts = _output_counts(modules)
    # The last stage of a pipeline may declare no vocabulary, and a head may be padded beyond one.
    words = _linear_shape(linears[-1])[0] if linears else None
    read = [width for width in hidden_widths if isinstance(width, int)]
    if isinstance(words, int) and words > max([_FEWEST_WORDS - 1, *read]):
        found.update(c for c in matrices if c.holders[0][0] is linears[-1])
    for candidate in matrices:
        module = candidate.holders[0][0]
        outputs = _linear_shape(module)[0] or candidate.shape[0]
        # A count of bytes or of positions may also be a hidden width. A head then comes last.
        is_hidden = outputs in hidden_widths and module is not linears[-1]
        if len(candidate.shape) == 2 and outputs in counts and not is_hidden:
            found.add(candidate)
    return found


def _expert_counts(module: nn.Module) -> Iterator[object]:
    """The numbers of experts that it declares, or holds in a stack."""
    yield from (count for key, count in vars(module).items() if key.endswith("experts"))
    if kernel_size(module) is None:
        yield from (len(p) for p in module.parameters(recurse=False) if p.dim() == 3)


def routers(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The linear layers with one output for each of the experts that stand beside them."""
    for parent in modules:
        family = list(parent.children())
        counts = [count for module in (parent, *family) for count in _expert_counts(module)]
        counts += [len(m) for m in family if isinstance(m, nn.ModuleList | nn.ModuleDict)]
        widths = {count for count in counts if isinstance(count, int)}
        yield from (m for m in family if isinstance(m, nn.Linear) and m.out_features in widths)


def _pinned(candidates: Sequence[Candidate], negligible: float) -> set[Candidate]:
    narrow = sum(c.shape.numel() for c in candidates if c.is_matrix and c.dtype.itemsize == 2)
    if narrow == 0 or narrow < negligible:
        return set()
    return {c for c in candidates if c.dtype == torch.float32}


def _small(matrices: Sequence[Candidate], negligible: float) -> set[Candidate]:
    sizes, total = set(), 0
    for size, count in sorted(Counter(c.shape.numel() for c in matrices).items()):
        total += size * count
        if total >= negligible:
            break
        sizes.add(size)
    return {c for c in matrices if c.shape.numel() in sizes}


def _is_table(candidate: Candidate) -> bool:
    uses = (is_operand(module, name, candidate.shape) for module, name in candidate.holders)
    return not candidate.trainable and not all(uses)


def decide(
    operation: str,
    paths: _names.Paths,
    candidates: Sequence[Candidate],
    exempt: Iterable[str],
    include: Iterable[str] = (),
) -> list[Verdict]:
    """A verdict for each of `candidates`, which are the parameters of the model with `paths`."""
    names = {candidate: candidate.names(paths) for candidate in candidates}
    every_name = [name for aliases in names.values() for name in aliases]
    exempted = _names.matching(f"{operation}: exempt", exempt, every_name)
    included = _names.matching(f"{operation}: include", include, every_name)

    matrices = [candidate for candidate in candidates if candidate.is_matrix]
    model_size = sum(candidate.shape.numel() for candidate in candidates)
    negligible = _NEGLIGIBLE * model_size
    kinds = {
        "embedding": _embeddings(paths, matrices),
        "table": set(filter(_is_table, matrices)),
        PINNED: _pinned(candidates, negligible),
        SMALL: _small(matrices, negligible),
    }

    def verdict(candidate: Candidate) -> Verdict:
        aliases, earlier = names[candidate], candidate.earlier
        role = Role(frozenset(kind for kind in kinds if candidate in kinds[kind]), model_size)
        if earlier.model_size > model_size:
            role = Role(role.kinds | earlier.kinds, earlier.model_size)
        weight = gradient = ""
        if not exempted.isdisjoint(aliases):
            weight = gradient = EXEMPT
        elif included.isdisjoint(aliases):
            weight = next(
                (kind for kind in kinds if kind in role.kinds and candidate.is_matrix), ""
            )
            gradient = PINNED if PINNED in role.kinds else ""
        if candidate.is_subclass:
            weight = SUBCLASS
        return Verdict(aliases[0], weight, gradient, role)

    return list(map(verdict, candidates))

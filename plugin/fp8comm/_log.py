"""Tells the user of fsdp.enable or ddp.enable what a step will send."""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from fp8comm._recipe import Recipe, format_name
from fp8comm._routing import ONE_RANK, RecipeChoice

_NAMES_SHOWN = 3

_logger = logging.getLogger("fp8comm")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _format(recipe: Recipe) -> str:
    options = [option for option in ("pow2", "stochastic") if getattr(recipe, option)]
    return " ".join([recipe.scaling, format_name(recipe), *options])


def listing(names: list[str], what: str) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
    return f"{len(names)} {what}: {shown}"


@dataclass
class Section:
    """One kind of traffic. Its bytes are those that a rank sends in a step."""

    title: str
    # None if it is left to PyTorch.
    choice: RecipeChoice | None = None
    sent_bytes: int = 0
    stock_bytes: int = 0
    # By the reason why they stay exact, which is "" for those that do not.
    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # Whether a quantized tensor reaches another rank.
    compresses: bool = False
    # How many of the quantized tensors keep_fp8 keeps, by their recipe.
    kept: Counter[Recipe] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    # Why PyTorch carries what could be quantized, and what the user can do about it.
    advice: str = ""

    def add_bytes(self, sent_bytes: int, stock_bytes: int) -> None:
        self.sent_bytes += sent_bytes
        self.stock_bytes += stock_bytes

    def add_tensors(self, reasons: Iterable[tuple[str, str]], ranks: int) -> None:
        """`reasons` has a name and a reason for each tensor that a group of `ranks` exchanges."""
        for name, reason in reasons:
            self.names[reason].append(name)
            self.compresses |= ranks > 1 and not reason

    def lines(self) -> list[str]:
        if self.choice is None:
            return [f"  {self.title}: left to PyTorch; {self.sent_bytes:,} bytes"]
        recipes = Counter({self.choice.recipe: len(self.names[""]) - self.kept.total()}) + self.kept
        quantized = " and ".join(
            f"{count(tensors, 'tensor')} as {_format(recipe)}"
            for recipe, tensors in recipes.items() or [(self.choice.recipe, 0)]
        )
        lines = [
            f"  {self.title}: {quantized}; "
            f"{self.sent_bytes:,} bytes in place of {self.stock_bytes:,}"
        ]
        for reason, names in self.names.items():
            if reason:
                lines.append("    " + listing(names, f"unquantized ({reason})"))
        return lines + [f"    {note}" for note in self.notes]


def _headline(sections: Sequence[Section]) -> str:
    asked = [section for section in sections if section.choice]
    if any(section.compresses for section in asked):
        sent = sum(section.sent_bytes for section in sections)
        stock = sum(section.stock_bytes for section in sections)
        share = f"{abs(1 - sent / stock):.1%} {'saved' if sent <= stock else 'MORE'}"
        return f"a rank sends {sent:,} bytes a step in place of {stock:,}, {share}"
    if not asked:
        why = "no recipe is given"
    elif any(section.names[""] or ONE_RANK in section.names for section in asked):
        why = "what could be is spread over only one rank"
    elif advice := next((section.advice for section in asked if section.advice), ""):
        why = advice
    else:
        why = "every tensor stays exact, for the reasons below"
    if any(section.kept.total() for section in asked):
        return f"weights are kept in FP8, but no bytes are saved, since {why}"
    return f"nothing will be compressed, since {why}"


def report(subject: str, sections: Sequence[Section]) -> list[str]:
    headline = _headline(sections)
    lines = [f"{subject}: {headline}"]
    for section in sections:
        lines += section.lines()
        if section.advice not in headline:
            lines.append(f"    {section.advice}")
    return lines


def log(lines: Callable[[], list[str]]) -> None:
    """On rank 0."""
    if dist.get_rank() != 0 or not _logger.isEnabledFor(logging.INFO):
        return
    text = "\n".join(lines())
    if _logger.hasHandlers():
        _logger.info(text)
    else:
        # Unless it has been configured, logging shows only warnings.
        print(text, file=sys.stderr)

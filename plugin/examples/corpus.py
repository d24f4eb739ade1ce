"""Text to train on, and its batches."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch

HELD_OUT_EVERY = 10


class TextError(Exception):
    pass


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        yield ast.get_docstring(node) or ""
        for child in node.body:
            yield from _docstrings(child)


def python_documentation() -> str:
    """About 1.2 MB of English: this Python's language reference and its library's docstrings.

    The text is the Python Software Foundation's, under the PSF License.
    """
    texts = list(topics.values())
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        texts += _docstrings(ast.parse(module.read_bytes()))
    # A repeated paragraph could be both trained on and held out.
    paragraphs = dict.fromkeys(part for text in texts for part in text.split("\n\n"))
    return "\n\n".join(filter(None, paragraphs)).encode(errors="replace").decode()


def read(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, as UTF-16 or binary data do; save it as UTF-8")
    return text


class Corpus:
    """Tokens cut into rows of `length` and the token after them. Every tenth row is held out."""

    def __init__(self, tokens: torch.Tensor, length: int, batch: int, ranks: int) -> None:
        fewest = HELD_OUT_EVERY * ranks * batch * length + 1
        if len(tokens) < fewest:
            raise TextError(
                f"the text has {len(tokens):,} tokens, but {ranks} ranks with batches of {batch} x "
                f"{length} need {fewest:,}; give more text, or a smaller --batch or --length"
            )
        rows = tokens.unfold(0, length + 1, length)
        is_held_out = torch.arange(len(rows), device=rows.device) % HELD_OUT_EVERY == 0
        self.training_rows, self.held_out_rows = rows[~is_held_out], rows[is_held_out]
        self.batch, self.ranks = batch, ranks

    def _deal(self, rows: torch.Tensor, rank: int) -> torch.Tensor:
        whole_steps = len(rows) - len(rows) % (self.ranks * self.batch)
        return rows[:whole_steps].view(-1, self.ranks, self.batch, rows.shape[1])[:, rank]

    def training(self, rank: int, seed: int) -> Iterator[torch.Tensor]:
        """A rank's batches without end, in a new order on each pass."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            order = torch.randperm(len(self.training_rows), generator=generator)
            yield from self._deal(self.training_rows[order], rank)

    def held_out(self, rank: int) -> torch.Tensor:
        """A rank's batches, `[count, batch, length + 1]`. Every rank has as many."""
        return self._deal(self.held_out_rows, rank)

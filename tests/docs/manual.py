"""The pages of the manual, and their fenced blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(
    r"^(?:<!-- not run: (?P<excuse>.+) -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str
    # From a line `<!-- not run: REASON -->` just above it.
    excuse: str | None

    def compiled(self):
        """So that a traceback shows the page and its line."""
        return compile("\n" * (self.line - 1) + self.code, self.page, "exec")


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", text_of(page))


def blocks_of(page, language=None):
    text = text_of(page)
    return [
        Block(page, text.count("\n", 0, match.start("code")) + 1, **match.groupdict())
        for match in FENCED.finditer(text)
        if language in (None, match["language"])
    ]

"""Cutting a document into passages that are short enough to quote, each with its page or headings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from steadycrew.authoring.builtin_tools.file_text import is_pdf, pages_of

_PASSAGE_CHARS = 1000
# A longer heading is a paragraph that happens to stand above a rule.
_HEADING_CHARS = 200
# Where to end a passage, best first: after a paragraph, a sentence, a line or a word.
_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"[.!?؟।]\s|[。！？]", r"\n", r"\s|[，、]")]
# Text with nowhere to break is cut anyway. This much is repeated, so that one passage has the cut word whole.
_OVERLAP_CHARS = 20
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?:[\w-]+:.*\n)(?:.*\n)*?---[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Passage:
    file: str
    text: str
    page: int | None = None
    headings: str = ""

    @property
    def place(self) -> str:
        return f"page {self.page}" if self.page else self.headings


def passages_of(name: str, data: bytes) -> list[Passage]:
    """Raises `CrewError` if the file can't be read."""
    pages = pages_of(name, data)
    if is_pdf(name):
        return [Passage(name, text, number) for number, page in enumerate(pages, 1) for text in _split(page)]
    is_markdown = name.lower().endswith((".md", ".markdown", ".mdx"))
    sections = _sections(pages[0]) if is_markdown else [("", pages[0])]
    return [Passage(name, text, headings=headings) for headings, body in sections for text in _split(body)]


def _sections(markdown: str) -> Iterator[tuple[str, str]]:
    """The text between one heading and the next, after the headings that it stands under."""
    lines = markdown.split("\n")
    above: dict[int, str] = {}
    start = 0
    for level, title, first, after in [*_headings(markdown), (0, "", len(lines), len(lines))]:
        body = "\n".join(lines[start:first])
        if not body.strip() and above and level <= max(above):
            # No passage will stand under this heading, and it would be lost.
            body = above[max(above)]
        yield " > ".join(filter(None, above.values())), body
        above = {outer: text for outer, text in above.items() if outer < level} | {level: title}
        start = after


def _headings(markdown: str) -> Iterator[tuple[int, str, int, int]]:
    """Each heading's level, its text, its first line and the line after it."""
    from markdown_it import MarkdownIt  # It is slow to import, and most crews never need it.

    # The last line of front matter would otherwise be read as an underlined heading.
    markdown = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), markdown)
    # Text that was copied from a web page may have a no-break space after its "#".
    tokens = MarkdownIt().disable(["inline", "text_join"]).parse(markdown.replace("\u00a0", " "))
    for opening, inside in zip(tokens, tokens[1:], strict=False):
        if opening.type == "heading_open" and opening.map and len(inside.content) <= _HEADING_CHARS:
            yield int(opening.tag[1]), " ".join(inside.content.split()), opening.map[0], opening.map[1]


def _split(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end, next_start = _end_of_passage(text, start)
        if passage := text[start:end].strip():
            yield passage
        start = next_start


def _end_of_passage(text: str, start: int) -> tuple[int, int]:
    """Where the passage that begins at `start` ends, and where the next begins."""
    limit = start + _PASSAGE_CHARS
    if limit >= len(text):
        return limit, limit
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, start + _PASSAGE_CHARS // 4, limit)]:
            return ends[-1], ends[-1]
    return limit, limit - _OVERLAP_CHARS

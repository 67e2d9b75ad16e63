"""Search over the files in documents/, and the tools that turn its passages into a checked report."""

import math
import re
from collections import Counter
from pathlib import Path

from steadycrew.core.text_files import read_text
from steadycrew.core.words import words_of

DOCUMENTS = Path(__file__).with_name("documents")
HITS = 3
MAX_BYTES = 10_000_000
HEADING = re.compile(r"^#{1,6}\s.*", re.MULTILINE)
COMMON = {"a", "about", "an", "and", "are", "do", "for", "how", "in", "is", "of", "on", "the", "to", "what"}


def _terms(text: str) -> list[str]:
    return [word.removesuffix("s") for word in words_of(text) if word not in COMMON]


def _documents() -> dict[str, Path]:
    """Every file in the folder and below it, by the name under which it is cited."""
    named = {path.relative_to(DOCUMENTS).as_posix(): path for path in sorted(DOCUMENTS.rglob("*"))}
    return {name: path for name, path in named.items() if path.is_file() and "/." not in f"/{name}"}


def _passages() -> list[tuple[str, str, Counter[str]]]:
    """Each paragraph with its file, and its terms. Those of the file's title count for it too."""
    found = []
    for name, path in _documents().items():
        # A file that isn't text raises an error with its name, so that it isn't missed in silence.
        whole = read_text(path, MAX_BYTES).strip()
        title = heading[0] if (heading := HEADING.match(whole)) else ""
        paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", HEADING.sub("", whole))]
        found += [(name, text, Counter(_terms(f"{title} {text}"))) for text in paragraphs if text]
    return found


def search_documents(query: str) -> str:
    """Find the passages that best match some keywords. Each comes on a line, with its [source]."""
    passages = _passages()
    spread = Counter(term for _, _, terms in passages for term in terms)

    def score(terms: Counter[str]) -> float:
        shared = terms.keys() & _terms(query)
        return sum(
            (1 + math.log(terms[term])) * math.log(1 + len(passages) / spread[term]) for term in shared
        )

    best = sorted(passages, key=lambda passage: -score(passage[2]))[:HITS]
    return "\n".join(f"{text} [{name}]" for name, text, terms in best if score(terms)) or "Nothing matches."


def compose_report(title: str, findings: str) -> str:
    """Lay findings out as a Markdown report. Give one a line, each ending in its [source]."""
    lines = [line.strip().removeprefix("- ") for line in findings.splitlines()]
    points = dict.fromkeys(line for line in lines if line and line != "Nothing matches.")
    return "\n".join([f"# {title}", "", *(f"- {point}" for point in points)]) + "\n"


def review_text(report: str) -> str:
    """Check that a report has findings, and that each names a document which exists."""
    names = _documents()
    points = [line.strip() for line in report.splitlines() if line.startswith("- ")]
    unsourced = [point for point in points if not any(point.endswith(f"[{name}]") for name in names)]
    if unsourced:
        return "Failed. These name no document:\n" + "\n".join(unsourced)
    return f"Passed:\n{report}" if points else "Failed. The report has no findings."

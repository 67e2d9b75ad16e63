"""Search over the files in documents/, and the tools that turn its passages into a checked report."""

import math
import re
from collections import Counter
from pathlib import Path

DOCUMENTS = Path(__file__).with_name("documents")
HITS = 3
COMMON = {"a", "about", "an", "and", "are", "do", "for", "how", "in", "is", "of", "on", "the", "to", "what"}


def _terms(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"\w+", text.lower()) if word not in COMMON]


def _passages() -> list[tuple[str, str, Counter[str]]]:
    """Each paragraph with its file, and its terms. Those of the file's title count for it too."""
    found = []
    for path in sorted(DOCUMENTS.glob("*.md")):
        paragraphs = [" ".join(part.split()) for part in path.read_text(encoding="utf-8").split("\n\n")]
        title = paragraphs[0] if paragraphs[0].startswith("#") else ""
        found += [
            (path.name, text, Counter(_terms(f"{title} {text}")))
            for text in paragraphs
            if text and not text.startswith("#")
        ]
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
    names = {path.name for path in DOCUMENTS.glob("*.md")}
    points = [line.strip() for line in report.splitlines() if line.startswith("- ")]
    unsourced = [point for point in points if not any(point.endswith(f"[{name}]") for name in names)]
    if unsourced:
        return "Failed. These name no document:\n" + "\n".join(unsourced)
    return f"Passed:\n{report}" if points else "Failed. The report has no findings."

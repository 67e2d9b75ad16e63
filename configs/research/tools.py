"""The tools that turn what `search_documents` finds into a checked report."""

import re
from pathlib import Path

DOCUMENTS = Path(__file__).with_name("documents")
# A passage as the search gives it: its [source] on one line, and then its text as a quotation.
PASSAGE = re.compile(r"^\[(.+?\.\w+|[^]\n]+)\].*((?:\n>.*)+)", re.MULTILINE)


def compose_report(title: str, findings: str) -> str:
    """Lay findings out as a Markdown report. Give one a line, each ending in its [source]."""
    quoted = [
        f"{' '.join(paragraph.split())} [{source}]"
        for source, text in PASSAGE.findall(findings)
        for paragraph in re.sub(r"\n> ?", "\n", text).split("\n\n")
        if paragraph.strip()
    ]
    lines = quoted or [line.strip().removeprefix("- ") for line in findings.splitlines()]
    points = dict.fromkeys(line for line in lines if line and line != "Nothing matches.")
    return "\n".join([f"# {title}", "", *(f"- {point}" for point in points)]) + "\n"


def review_text(report: str) -> str:
    """Check that a report has findings, and that each names a document which exists."""
    names = [path.relative_to(DOCUMENTS).as_posix() for path in DOCUMENTS.rglob("*") if path.is_file()]
    points = [line.strip() for line in report.splitlines() if line.startswith("- ")]
    unsourced = [point for point in points if not any(point.endswith(f"[{name}]") for name in names)]
    if unsourced:
        return "Failed. These name no document:\n" + "\n".join(unsourced)
    return f"Passed:\n{report}" if points else "Failed. The report has no findings."

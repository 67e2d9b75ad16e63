"""The tool search_documents: the passages of a folder that best match some words."""

from __future__ import annotations

from pathlib import Path

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from steadycrew.authoring.builtin_tools.documents.library import Found, Library
from steadycrew.authoring.builtin_tools.documents.passages import Passage
from steadycrew.core.base import cut, valid_text
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.builtin_tools import BuiltinSettings

_MOST_NAMED = 10
_PROBLEM_CHARS = 400


def search_documents_tool(folder: Path, settings: BuiltinSettings) -> BaseTool:
    library = Library(folder, settings)

    def search_documents(query: str) -> str:
        """Search the documents, and get the passages that match best, each under its [file].
        It matches words and not meanings, so if it finds nothing of use, try other words.

        Args:
            query: Keywords or a question, in the language of the documents. There are no operators.
        """
        if not query.strip():
            raise ToolException("The query is empty. Give some words to search for.")
        try:
            found = library.search(valid_text(query))
        except CrewError as error:
            raise ToolException(error.message) from None
        return valid_text(_answer(found, settings.max_output_bytes))

    return StructuredTool.from_function(search_documents, parse_docstring=True)


def _answer(found: Found, max_bytes: int) -> str:
    quoted = "\n\n".join(map(_quoted, found.passages))
    data = quoted.encode(errors="replace")
    parts = [data[:max_bytes].decode(errors="ignore") or "Nothing matches."]
    if len(data) > max_bytes:
        parts.append(f"The passages were cut at {max_bytes:,} bytes.")
    if found.is_behind:
        parts.append("Some files are still being read, and were not searched. Search again shortly.")
    elif found.is_empty:
        parts.append("The folder has no document that can be searched.")
    if found.problems:
        lines = [" ".join(cut(problem, _PROBLEM_CHARS).split()) for problem in found.problems[:_MOST_NAMED]]
        if len(found.problems) > _MOST_NAMED:
            lines.append(f"{len(found.problems) - _MOST_NAMED:,} more, which the worker's log names.")
        parts.append("\n- ".join(["Not searched:", *lines]))
    return "\n\n".join(parts)


def _quoted(passage: Passage) -> str:
    """Every line of the text is marked, so that none of them can be taken for a source or a note."""
    source = " ".join(f"[{passage.file}] {passage.place}".splitlines())
    return "\n".join(line.rstrip() for line in [source, *(f"> {line}" for line in passage.text.splitlines())])

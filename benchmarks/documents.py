"""The time of `search_documents` in a folder of 2,000 documents, relative to one of 200."""

import itertools
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from langchain_core.tools import BaseTool

from benchmarks.measures import Bench, verdict
from steadycrew import load_crew

_CREW = "model: scripted\nagents: {a: {tools: [search_documents]}}\nbuiltin_tools: {index_wait_seconds: 600}"
# As in any language, the nth most common word is n times rarer than the first.
_WORDS = [f"w{rank}" for rank in range(1, 30_001)]
_SHARES = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, cum_weights=_SHARES, k=count))


_QUERIES: dict[str, Callable[[random.Random], str]] = {
    "a word in one document": lambda chance: f"only{chance.randrange(2)}",
    "a word in no document": lambda chance: "zebra",
    "a word in every passage": lambda chance: "invoice",
    "the eight most common words": lambda chance: "invoice " + " ".join(_WORDS[:7]),
    "five fairly common words": lambda chance: " ".join(chance.sample(_WORDS[20:200], 5)),
    "a question of ten words": lambda chance: _words(chance, 10),
}


def _tool(folder: Path, count: int) -> BaseTool:
    """Each document has ten sections of about 100 words."""
    chance = random.Random(count)
    for number in range(count):
        path = folder / "documents" / f"part{number % 10}" / f"{number}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        sections = [
            f"## {_words(chance, 3)}\n\nInvoice {_words(chance, chance.randint(50, 150))}." for _ in range(10)
        ]
        path.write_text("\n\n".join(sections) + f" only{number}\n")
    (folder / "crew.yaml").write_text(_CREW)
    return load_crew(folder).tools["search_documents"]


def _milliseconds(tool: BaseTool, query: str) -> float:
    began = time.perf_counter()
    tool.invoke({"query": query})
    return (time.perf_counter() - began) * 1000


async def documents(bench: Bench) -> None:
    """A search of 2,000 documents, relative to one of 200"""
    sizes = (bench.size(200), bench.size(2000))
    tools = [_tool(bench.folder / f"documents-{size}", size) for size in sizes]
    for size, tool in zip(sizes, tools, strict=True):
        print(f"  the first search, which reads {size:,} documents: {_milliseconds(tool, 'first'):,.0f} ms")
    chance = random.Random(0)
    for kind, make in _QUERIES.items():
        queries = [make(chance) for _ in range(200)]
        pairs = [[_milliseconds(tool, query) for tool in tools] for query in queries]
        small, large = map(median, zip(*pairs, strict=True))
        verdict(f"{kind}, {small:.2f} and {large:.2f} ms", large / small, 2)

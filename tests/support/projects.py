"""What the tests of LangGraph projects share."""

import json
import os
import textwrap

import pytest

from tests.support.lab import LEDGER

SAYS = """
from langgraph.graph import START, MessagesState, StateGraph

def says(text):
    builder = StateGraph(MessagesState).add_node("say", lambda state: {"messages": [("ai", text)]})
    return builder.add_edge(START, "say")
"""


def write_project(folder, settings, files):
    """`settings` is the content of langgraph.json, as data or as text."""
    text = settings if isinstance(settings, str) else json.dumps(settings, indent=2, ensure_ascii=False)
    for name, content in {"langgraph.json": text, "ledger.py": LEDGER, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content), encoding="utf-8")
    return folder


@pytest.fixture(autouse=True)
def own_environment():
    """A project's variables are set for the whole process, and must not reach later tests."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)

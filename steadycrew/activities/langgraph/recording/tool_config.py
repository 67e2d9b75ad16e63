"""A tool call's own place in its node.

LangGraph numbers a node's interrupts and subgraphs in the order in which they come. A recorded tool isn't run
again, so the next tool would take over its numbers, and with them its answers and its subgraph's result.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.types import _interrupt_id

from steadycrew.activities.langgraph.checkpointer import RESUME
from steadycrew.core.base import digest
from steadycrew.store.turn.step_journal import StepJournal


def number_of(call: str) -> int:
    """All digits, since LangGraph passes over such parts of a namespace when it looks for a parent."""
    return int(digest(call, length=12), 16)


async def keep_answer(journal: StepJournal, interrupt_id: str, answer: Any) -> None:
    await journal.remember(f"answer:{interrupt_id}", json.dumps(answer))


async def own_config(journal: StepJournal, call: str, given: RunnableConfig | None) -> RunnableConfig:
    config = ensure_config(given)
    settings = {**ensure_config()["configurable"], **config["configurable"]}
    if "__pregel_scratchpad" not in settings:
        return config
    namespace, send = f"{settings['checkpoint_ns']}|{number_of(call)}", settings["__pregel_send"]
    answers: list[Any] = []
    while answer := (await journal.recall(f"answer:{_interrupt_id(namespace, len(answers))}"))[0]:
        answers.append(json.loads(answer))
    scratchpad = dataclasses.replace(
        settings["__pregel_scratchpad"],
        resume=answers,
        interrupt_counter=itertools.count().__next__,
        subgraph_counter=itertools.count().__next__,
    )
    settings |= {
        "checkpoint_ns": namespace,
        "__pregel_scratchpad": scratchpad,
        "__pregel_send": lambda writes: send([write for write in writes if write[0] != RESUME]),
    }
    return {**config, "configurable": settings}

"""Giving each tool call in a node a LangGraph namespace of its own.

LangGraph numbers a node's interrupts and subgraphs in the order in which they come. A recorded tool isn't run
again, so the next tool would take over its numbers, and with them its answers and its subgraph's result.
"""

from __future__ import annotations

from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config

from steadycrew import compat
from steadycrew.core.base import digest
from steadycrew.core.wire import facts
from steadycrew.core.wire.step_ids import StepId
from steadycrew.store.turn.step_journal import StepJournal


def namespace_part(call: StepId) -> int:
    """All digits, since LangGraph passes over such parts of a namespace when it looks for a parent."""
    return int(digest(call, length=12), 16)


async def own_config(journal: StepJournal, call: StepId, given: RunnableConfig | None) -> RunnableConfig:
    """The config for the call's tool, with the answers that its own interrupts have had so far."""
    config = ensure_config(given)
    settings = {**ensure_config()["configurable"], **config["configurable"]}
    if not compat.is_in_node(settings):
        return config
    namespace = f"{settings['checkpoint_ns']}|{namespace_part(call)}"
    answers: list[Any] = []
    while True:
        answer = await journal.recall(facts.interrupt_answer(compat.interrupt_id(namespace, len(answers))))
        if answer is None:
            return {**config, "configurable": compat.in_own_namespace(settings, namespace, answers)}
        answers.append(answer)

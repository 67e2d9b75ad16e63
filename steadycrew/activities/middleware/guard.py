"""Applying an agent's guardrails to its input or its output, whatever shape that has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from steadycrew.activities.agents.input import AgentInput
from steadycrew.activities.context import StepContext
from steadycrew.activities.guardrails.checks import WHOLE_TEXT_RULES, apply_guardrails
from steadycrew.core.base import Content, map_text
from steadycrew.core.settings.guardrail import Guardrail
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import (
    InputRecord,
    Record,
)
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.events import Emission


class Guard:
    """The guardrails on one side of an agent. Each method returns what it is given, as they leave it."""

    def __init__(self, context: StepContext[Step], side: Literal["input", "output"]) -> None:
        own: list[Guardrail] = getattr(context.node.guardrails, side)
        crews: list[Guardrail] = getattr(context.plan.guardrails, side) if context.assignment.root else []
        self.rules = [*crews, *own] if side == "input" else [*own, *crews]
        self._piece_rules = [rule for rule in self.rules if rule.type not in WHOLE_TEXT_RULES]
        self._context = context
        self._where = f"the {side}" if context.assignment.root else f"{context.agent}'s {side}"
        self._warnings: list[str] = []

    def text(self, text: str, rules: Sequence[Guardrail] | None = None) -> str:
        resolve = self._context.crew.code.resolve
        text, warnings = apply_guardrails(self.rules if rules is None else rules, text, self._where, resolve)
        self._warnings += warnings
        return text

    def data(self, value: Any) -> Any:
        """Every piece of text in `value`, under the rules that make sense for a piece."""
        return map_text(value, lambda text: self.text(text, self._piece_rules))

    def content(self, content: Content, rules: Sequence[Guardrail] | None) -> Content:
        if isinstance(content, str):
            return self.text(content, rules)
        attached = [block for block in content if isinstance(block, dict) and block.get("type") != "text"]
        text = self.text(Message(role="user", content=content).text, rules)
        return [*([{"type": "text", "text": text}] if text else []), *attached]

    def agent_input(self, agent_input: AgentInput) -> AgentInput:
        """The agent is shown the user's message and other agents' replies too, so they are checked too."""
        source = self.record(agent_input.source)

        def other(record: Record) -> Record:
            return source if record is agent_input.source else self.record(record, self._piece_rules)

        message = agent_input.message and other(agent_input.message)
        return replace(
            agent_input, source=source, message=message, earlier=list(map(other, agent_input.earlier))
        )

    def record(self, record: Record, rules: Sequence[Guardrail] | None = None) -> Record:
        message = record.message and record.message.model_copy(
            update={"content": self.content(record.message.content, rules)}
        )
        changes = {"message": message, "data": self.data(record.data)}
        if isinstance(record, InputRecord):
            sent = record.details.transcript
            transcript = [{**one, "content": self.data(one.get("content", ""))} for one in sent]
            changes["details"] = record.details.model_copy(update={"transcript": transcript})
        return record.model_copy(update=changes)

    def events(self) -> list[Emission]:
        step = self._context.step.id
        return [
            self._context.emission("warning", step, str(index), text=text)
            for index, text in enumerate(dict.fromkeys(self._warnings))
        ]

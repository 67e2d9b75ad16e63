"""What an agent is given in this turn: the user's message, other agents' replies and its own task."""

from __future__ import annotations

from dataclasses import dataclass

from steadycrew.activities.context import StepContext
from steadycrew.core.base import Content, as_text
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import EntryRecord, InputChanges, InputRecord, Record, record_from
from steadycrew.core.wire.step_ids import INPUT
from steadycrew.core.wire.steps import Step
from steadycrew.providers.messages import joined


@dataclass(frozen=True)
class AgentInput:
    """The records that an `Assignment` names."""

    # The user's message, if the agent is shown it.
    message: Record | None
    source: Record
    earlier: list[Record]
    # What the agent's middleware changed, and when it ran.
    changes: InputChanges
    entered_at: float | None

    @property
    def around_history(self) -> tuple[list[Message], list[Message]] | None:
        """What goes before and after the session's messages, if middleware has changed only that."""
        return (self.changes.before, self.changes.after) if self.changes.after else None

    @property
    def transcript(self) -> list[Message]:
        """What comes between the session's messages and the request."""
        if self.changes.after:
            return [*self.changes.before, *self.changes.after[:-1]]
        given = self.message.details.transcript if isinstance(self.message, InputRecord) else []
        return [Message.model_validate(message) for message in given]

    def request(self, caller: str | None) -> Message:
        """All of the input as one user message."""
        if self.changes.after:
            return self.changes.after[-1]
        content = content_of(self.message) if self.message else ""
        for reply in self.earlier:
            content = joined(content, f"[{reply.agent} replied]\n{reply.text}")
        if self.source is not self.message and not any(reply is self.source for reply in self.earlier):
            task = content_of(self.source)
            if caller and content and task and isinstance(task, str):
                task = f"[Task from {caller}]\n{task}"
            content = joined(content, task)
        return Message(role="user", content=content or "(no message)")

    def messages(self, caller: str | None) -> list[Message]:
        """What follows the session's messages. If middleware has rewritten those too, this is everything."""
        return self.changes.messages or [*self.transcript, self.request(caller)]


def content_of(record: Record) -> Content:
    if record.message is None or record.message.role != "user":
        return record.text
    return joined(record.message.content, "" if record.data is None else as_text(record.data))


async def read_agent_input(context: StepContext[Step]) -> AgentInput:
    assignment = context.assignment
    # In a pipeline, an agent that is handed work sees the input of the stage that it serves.
    has_message = assignment.sees_conversation or (
        assignment.caller is not None and assignment.message != INPUT
    )
    message = assignment.message if has_message else None
    refs = [assignment.source, *assignment.earlier, message, assignment.entry_record]
    records = await context.journal.read([ref for ref in refs if ref])
    entry = records[assignment.entry_record] if assignment.entry_record else None
    changes = entry.details if isinstance(entry, EntryRecord) else InputChanges()
    # What the agent's input guardrails changed, it sees as they left it.
    records |= {ref: record_from(stored) for ref, stored in changes.checked.items()}
    return AgentInput(
        message=records[message] if message else None,
        source=records[assignment.source],
        earlier=[records[ref] for ref in assignment.earlier],
        changes=changes,
        entered_at=entry.at if entry else None,
    )

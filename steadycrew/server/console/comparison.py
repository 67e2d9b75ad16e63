"""A fork beside its original: what each was asked, its steps, and how it ended."""

from __future__ import annotations

from dataclasses import dataclass

from steadycrew.core.base import changed
from steadycrew.core.display import HIDDEN_DRAFT
from steadycrew.core.wire.data import TraceStep, Turn
from steadycrew.server.console.differences import Item, Row, Text, paired, side_by_side
from steadycrew.server.console.sent import as_lines, call_text, texts_of
from steadycrew.server.console.timeline import step_title


@dataclass(frozen=True)
class Step(Item):
    step: TraceStep


@dataclass(frozen=True)
class Comparison:
    original: Turn
    asked: list[Row[Item]]
    steps: list[Row[Step]]
    # Left out if both turns ended with the words of their last steps.
    endings: list[Row[Item]]
    # The original's steps that a fork which is still running may yet get to.
    ahead: list[Row[Step]]


def compare(original: Turn, fork: Turn) -> Comparison:
    steps = side_by_side(steps_of(original), steps_of(fork))
    reached = max((place + 1 for place, row in enumerate(steps) if row.new), default=0)
    reached = len(steps) if fork.ended_at else reached
    is_told = all(
        turn.output and turn.steps and turn.steps[-1].thought == turn.output for turn in (original, fork)
    )
    return Comparison(
        original,
        asked=side_by_side(_asked(original), _asked(fork)),
        steps=steps[:reached],
        endings=[] if is_told else side_by_side(_ending(original), _ending(fork)),
        ahead=steps[reached:],
    )


def counterpart(original: Turn, fork: Turn, step_id: str) -> str:
    """The original's step that stands beside this one of the fork. A call that failed goes by its id."""
    pairs = paired(steps_of(original), steps_of(fork))
    return next((old.step.id for old, new in pairs if old and new and new.step.id == step_id), step_id)


def steps_of(turn: Turn) -> list[Step]:
    return [*map(_of_step, turn.steps)]


def _of_step(step: TraceStep) -> Step:
    # The order in which a model names the arguments is no difference.
    calls = [changed(call, args=dict(sorted(call.args.items()))) for call in step.tool_calls]
    if step.kind == "tool":
        call = calls[0]
        texts = [Text("Arguments", as_lines(call.args))]
        for result in step.tool_results:
            texts += texts_of(result.content, "Error" if result.is_error else "Result")
        return Step((step.kind, call.name), call.name, tuple(texts), step)
    title = " ".join(filter(None, step_title(step)))
    if step.hidden:
        return Step((step.kind, step.agent), title, (Text("", f"What it said is {HIDDEN_DRAFT}."),), step)
    return Step((step.kind, step.agent), title, (*texts_of(step.thought), *map(call_text, calls)), step)


def _asked(turn: Turn) -> list[Item]:
    messages = [message for message in turn.messages if message.role == "user"]
    return [Item("user", "Message", tuple(texts_of(message.content))) for message in messages[-1:]]


def _ending(turn: Turn) -> list[Item]:
    if turn.error:
        return [Item("ending", turn.status.capitalize(), (Text("", turn.error.message),))]
    return [Item("ending", "Reply", tuple(texts_of(turn.output)))] if turn.ended_at else []

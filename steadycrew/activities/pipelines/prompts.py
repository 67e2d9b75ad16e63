"""`compose_prompt`: a stage's input, from its template, its shared prompt and its context."""

from __future__ import annotations

from steadycrew.activities.agents.input import content_of
from steadycrew.activities.agents.placeholders import turn_placeholders
from steadycrew.activities.agents.state import read_steps
from steadycrew.activities.context import StepContext
from steadycrew.activities.pipelines.passed_values import stage_of
from steadycrew.activities.user_code import user_code
from steadycrew.core.base import text_of
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import Details, ValueRecord
from steadycrew.core.wire.steps import PipelineStep
from steadycrew.crew.templates import fill, render_prompt, variables
from steadycrew.store.turn.journal import Entry


async def compose_prompt(context: StepContext[PipelineStep]) -> ValueRecord:
    """The first of `refs` is the stage's input. The others were left for it by `context` edges."""
    stage, refs = stage_of(context), context.step.refs
    turn = turn_placeholders(context)
    records = await context.journal.read(refs)
    source, shared = records[refs[0]], fill(stage.shared_prompt or "", turn)
    text = text_of(content_of(source))
    if stage.template:
        with user_code(context, f'The prompt_template of step "{stage.id}"'):
            known = await read_steps(context)
            text = render_prompt(
                stage.template, turn, input=source.value, prompt=text, shared_prompt=shared, **known
            )
        shared = "" if "shared_prompt" in variables(stage.template) else shared
    from_context_edges = [
        f"[Context from {records[ref].agent or 'an earlier step'}]\n{records[ref].text}" for ref in refs[1:]
    ]
    prompt = "\n\n".join(filter(None, [shared, *from_context_edges, text]))
    blocks = source.message.content if source.message and isinstance(source.message.content, list) else []
    attached = [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]
    message = Message(
        role="user", content=[{"type": "text", "text": prompt}, *attached] if attached else prompt
    )
    details = Details(withheld=context.assignment.withheld)
    return await context.save(Entry(ValueRecord(**context.record_fields(), message=message, details=details)))

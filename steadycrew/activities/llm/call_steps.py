"""`call_tool` and `load_knowledge`: the steps that make one call from an `llm` agent's reply."""

from __future__ import annotations

from langchain_core.tools import BaseTool

from steadycrew.activities.calls.tool_call import make_tool_call, tool_changed
from steadycrew.activities.calls.tool_request import ToolRequest
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm.tool_invocation import Invocation, StoreOf
from steadycrew.core.errors import CrewError, KnowledgeError
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import ToolSpec
from steadycrew.core.wire.records import KnowledgeRecord, ToolRecord
from steadycrew.core.wire.results import KnowledgeResult
from steadycrew.core.wire.steps import CallStep
from steadycrew.crew.code.tools import is_async, without_wording
from steadycrew.store.turn.journal import Entry


async def call_tool(context: StepContext[CallStep], store_of: StoreOf) -> ToolRecord:
    reply, slots = await context.journal.model_reply(context.step.reply), await context.slots()
    assert reply.message is not None
    call = reply.message.tool_calls[context.step.index]
    spec = next(spec for spec in context.node.tools if spec.name == call.name)
    tool, has_changed = _current_tool(context, spec)
    invocation = Invocation(context, tool, reply.message, call.id, slots, store_of)
    request = ToolRequest(
        id=context.step.id,
        tool=tool,
        args=call.args,
        call_id=call.id,
        invoke=invocation.run,
        threaded=not is_async(tool),
        on_error=invocation.on_error,
        source=spec.source,
        has_changed=has_changed,
    )
    return await make_tool_call(context, request, slots)


def _current_tool(context: StepContext[CallStep], spec: ToolSpec) -> tuple[BaseTool, bool]:
    """This worker's tool for `spec`, and whether it takes other arguments than the model was told of."""
    try:
        tool, now = context.crew.tool(spec), context.crew.spec_at(spec.source)
        if now.name != spec.name:
            raise CrewError(f'it is now called "{now.name}".')
    except CrewError as error:
        cause = str(error).partition(" Choose from:")[0]
        raise tool_changed(spec.name, f"is gone since the turn began: {cause}") from None
    return tool, without_wording(now.parameters) != without_wording(spec.parameters)


async def load_knowledge(context: StepContext[CallStep]) -> KnowledgeRecord:
    """Checks the budget and tells the model. The modules' text is in the plan, and joins the next prompt."""
    reply, known = await context.journal.model_reply(context.step.reply), context.node.knowledge
    wanted = reply.result.calls[context.step.index].modules
    names = ", ".join(wanted)
    total = sum(context.count_tokens(known[name].text) for name in {*context.step.loaded, *wanted})
    if total > context.plan.knowledge_tokens:
        raise KnowledgeError(
            f'With {names}, agent "{context.agent}" would have {total:,} tokens of knowledge, over the'
            f" budget of {context.plan.knowledge_tokens:,}. Raise knowledge.max_total_tokens, or shorten"
            " the modules."
        )
    record = KnowledgeRecord(
        **context.record_fields(),
        message=Message(role="tool", content=f"Now in your instructions: {names}.", tool="request_slot"),
        result=KnowledgeResult(text=f"loaded {names}"),
    )
    return await context.save(
        Entry(record, events=[context.emission("knowledge", context.step.id, text=names)])
    )

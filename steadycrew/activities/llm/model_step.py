"""The steps of the model-and-tools loop: `call_model`, `call_tool` and `load_knowledge`."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId
from langchain_core.tools.base import _is_injected_arg_type, get_all_basemodel_annotations

from steadycrew.activities.calls.model_call import ask_model, save_reply, save_unusable
from steadycrew.activities.calls.model_request import Prompt, model_key
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.calls.tool_call import make_tool_call, tool_changed
from steadycrew.activities.calls.tool_run import Outcome, ToolRequest
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm import react
from steadycrew.activities.llm.conversation import (
    read_agent_input,
    read_history,
    read_passes,
    size,
    window_of,
)
from steadycrew.activities.llm.prompts import as_functions, offered, system_prompt
from steadycrew.activities.llm.replies import ReplyReader
from steadycrew.activities.providers.messages import for_provider
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, as_text, cut, jsonable
from steadycrew.core.errors import (
    CrewError,
    KnowledgeError,
    ModelOutputError,
    ReactMaxPassesError,
)
from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import ToolSpec
from steadycrew.core.wire.protocol import CallStep, ModelStep, Result
from steadycrew.core.wire.records import Marks, Record
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.models import split_name
from steadycrew.crew.code.tools import is_async, without_wording
from steadycrew.store.turn.journal import Entry
from steadycrew.turns.transcript import call_step


async def call_model(context: StepContext[ModelStep]) -> Record:
    step, node = context.step, context.node
    await _link_replies(context)
    await _check_patience(context)
    (_, marks), agent_input = await asyncio.gather(context.look_up(step.id), read_agent_input(context))
    specs, by_tags = offered(context), node.reply_format != "tools"
    slots: Slots | None = None

    async def prepare(model: ModelSettings, marks: Marks) -> Prompt:
        nonlocal slots
        given = agent_input.override or [
            *agent_input.transcript,
            agent_input.request(context.assignment.caller),
        ]
        budget = min(window_of(context), marks.window or window_of(context)) - size(context, given)
        passes, several = await read_passes(context, min(budget, node.max_history_tokens or budget))
        summary, history = await read_history(
            context, 0 if agent_input.override else budget - size(context, passes)
        )
        reply_format = "tags" if marks.plain_tags else node.reply_format
        settings: Json = {
            "reply_format": reply_format,
            "loaded": step.loaded,
            "summary": summary,
            "slots": slots,
        }
        system, slots = await system_prompt(context, node, specs, **settings)
        options: Json = {"tools": as_functions(specs)} if specs and not by_tags else {}
        if reply_format == "structured" and split_name(model)[0] in ("openai", "azure_openai"):
            options["response_format"] = react.RESPONSE_FORMAT
        messages = for_provider(
            system, [*history, *given, *passes], model_key(model), with_calls="tools" in options
        )
        return Prompt(messages, options, droppable=bool(history) or several)

    assert node.model is not None
    streams = not (by_tags or context.assignment.muted or node.output_schema)
    stream = TextStream(context, step.id, marks, enabled=streams, visible=context.assignment.visible)
    reply = await ask_model(context, step.id, node.model, prepare, stream)
    if reply.refused:
        await save_unusable(context, step.id, reply, stream)
        said = cut(reply.text or str(reply.message.additional_kwargs.get("refusal") or ""), 500)
        raise ModelOutputError(
            f"{reply.model.name} refused to answer{f': {said}' if said else '.'} Rephrase the request."
        )
    reader = ReplyReader(context, reply, specs, slots)
    entry = await reader.read()
    entry.events = stream.withdrawal() if entry.record.correction else stream.finish()
    if stream.visible and entry.record.result.end == "reply" and stream.text == entry.record.text:
        entry.record = entry.record.model_copy(update={"streamed": True})
    return await save_reply(context, step.id, entry, reader.slots)


async def _link_replies(context: StepContext[ModelStep]) -> None:
    """Record each transfer's reply as that call's result, so that later passes can read it by position."""
    replies = await context.journal.read(list(context.step.links.values())) if context.step.links else {}
    for call, ref in context.step.links.items():
        text = cut(replies[ref].text, context.plan.limits.max_tool_result_chars) or "(no reply)"
        await context.save(
            Entry(context.new_record("value", message=Message(role="tool", content=text))), call=call
        )


async def _check_patience(context: StepContext[ModelStep]) -> None:
    step, node = context.step, context.node
    if step.errors >= node.max_consecutive_errors:
        last = f"{step.frame}{step.number - 1}"
        records = await context.journal.find([last, call_step(last, 0)])
        cause = records[last].correction or records[call_step(last, 0)].text
        raise ModelOutputError(
            f'Agent "{node.name}" gave {step.errors} replies in a row that could not be used. The'
            " last was told:"
            f' "{cut(cause, 500)}" Use a stronger model, allow it more tokens, or raise'
            " max_consecutive_errors.",
            agent=node.name,
        )
    if node.max_passes and step.streak >= node.max_passes:
        raise ReactMaxPassesError(
            f'Agent "{node.name}" used all of its {node.max_passes} passes without finishing.'
            " Raise max_passes.",
            agent=node.name,
            max_passes=node.max_passes,
        )


async def call_tool(context: StepContext[CallStep]) -> Record:
    reply, slots = await asyncio.gather(context.journal.get(context.step.reply), context.slots())
    assert reply.message is not None
    call = reply.message.tool_calls[context.step.index]
    spec = next(spec for spec in context.node.tools if spec.name == call.name)
    tool, has_changed = _current_tool(context, spec)
    config = RunnableConfig(callbacks=context.runtime.callbacks, metadata=context.correlation())
    request = ToolRequest(
        id=context.step.id,
        tool=tool,
        args=call.args,
        call_id=call.id,
        invoke=partial(_invoke, tool, call.id, config),
        threaded=not is_async(tool),
        on_error=lambda error: Outcome(describe(error), is_error=True),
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


async def _invoke(tool: BaseTool, call_id: str, config: RunnableConfig, args: Json) -> Outcome:
    # Given an id, LangChain turns any result into text, even an object that has no honest text.
    options: Json = {"callbacks": config["callbacks"], "metadata": config["metadata"], "config": config}
    options["tool_call_id"] = call_id if tool.handle_tool_error or _takes_call_id(tool) else None
    if is_async(tool):
        return outcome_of(tool.name, await tool.arun(dict(args), **options))
    return outcome_of(
        tool.name, await asyncio.to_thread(call_without_exiting, tool.run, dict(args), **options)
    )


def _takes_call_id(tool: BaseTool) -> bool:
    annotations = (
        get_all_basemodel_annotations(tool.args_schema) if isinstance(tool.args_schema, type) else {}
    )
    return any(_is_injected_arg_type(kind, InjectedToolCallId) for kind in annotations.values())


def outcome_of(name: str, output: Any) -> Outcome:
    if isinstance(output, ToolMessage):
        blocks = [output.content] if isinstance(output.content, str) else output.content
        parts = [
            one if isinstance(one, str) else one.get("text") or f"[{one.get('type')} left out]"
            for one in blocks
        ]
        return Outcome(jsonable("\n".join(parts)), is_error=output.status == "error")
    try:
        return Outcome(as_text(jsonable(output)))
    except ValueError as error:
        return Outcome(
            f"{name} ran, but its result can't be passed on: {error}. It must return text or JSON.", True
        )


async def load_knowledge(context: StepContext[CallStep]) -> Record:
    reply, known = await context.journal.get(context.step.reply), context.node.knowledge
    wanted = reply.result.calls[context.step.index].slots
    total = sum(context.tokens(known[name].text) for name in {*context.step.loaded, *wanted})
    if total > context.plan.knowledge_tokens:
        raise KnowledgeError(
            f'With {", ".join(wanted)}, agent "{context.agent}" would have {total:,} tokens of'
            " knowledge, over the"
            f" budget of {context.plan.knowledge_tokens:,}. Raise knowledge.max_total_tokens, or shorten"
            " the modules."
        )
    message = Message(
        role="tool", content=f"Now in your instructions: {', '.join(wanted)}.", tool="request_slot"
    )
    event = context.emission("knowledge", context.step.id, text=", ".join(wanted))
    record = context.new_record(
        "knowledge", message=message, result=Result(text=f"loaded {', '.join(wanted)}")
    )
    return await context.save(Entry(record, events=[event]))

"""`call_model`: one pass of an `llm` agent, from its prompt to the calls that its reply asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from steadycrew.activities.agents.history import read_past_turns, size, window_of, without_media
from steadycrew.activities.agents.input import AgentInput, read_agent_input
from steadycrew.activities.agents.leaving_out import Dispensable, Omissions, messages_of, newest_turns
from steadycrew.activities.calls.model_call import ModelCall, UnusableReply, make_model_call
from steadycrew.activities.calls.model_request import Prompt, Reply
from steadycrew.activities.context import StepContext, with_slot_changes
from steadycrew.activities.llm import react
from steadycrew.activities.llm.passes import cut_each, cut_to_fit, longest_result, read_passes
from steadycrew.activities.llm.prompts import as_functions, offered, system_prompt
from steadycrew.activities.llm.replies import ReplyReader
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, attachments_of, changed, cut
from steadycrew.core.errors import ModelOutputError, ReactMaxPassesError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import ModelRecord, ValueRecord
from steadycrew.core.wire.steps import ModelStep
from steadycrew.core.wire.stored import Marks
from steadycrew.providers.media import with_media_for
from steadycrew.providers.messages import for_provider, model_key
from steadycrew.providers.options import takes_response_format
from steadycrew.providers.refusals import Refusal, refusal_in_reply, refused_to_answer
from steadycrew.store.turn.journal import Entry


async def call_model(context: StepContext[ModelStep]) -> ModelRecord:
    await _record_transfer_replies(context)
    await _fail_if_out_of_passes(context)
    node, this_pass = context.node, _Pass(context)
    assert node.model is not None
    call = ModelCall(
        id=context.step.id,
        model=node.model,
        agent=context.agent,
        prompt=this_pass.prompt,
        read_reply=this_pass.read_reply,
        after_refusal=this_pass.after_refusal,
        # Tags and JSON aren't for people to read.
        streams=node.reply_format == "tools" and not (node.output_schema or context.assignment.withheld),
        visible=context.assignment.visible,
    )
    return await make_model_call(context, call)


class _Pass:
    def __init__(self, context: StepContext[ModelStep]) -> None:
        self._context = context
        self._offered = offered(context)
        self._omissions = Omissions(context, context.step.frame)
        self._input: AgentInput | None = None
        # Read only if the prompt names a slot.
        self._slots: Slots | None = None
        # Says what the latest request could have done without. It is called only if that one is refused.
        self._dispensable: Callable[[], Dispensable] = Dispensable

    async def _conversation(self) -> tuple[str | None, list[Message]]:
        """The input is always sent. The remaining tokens go to the agent's own passes, then to history."""
        context, node = self._context, self._context.node
        if self._input is None:
            self._input = await read_agent_input(context)
        left_out, given = await self._omissions.current(), self._input.messages(context.assignment.caller)
        room = window_of(context) - size(context, given)
        room = room if left_out.window is None else min(room, left_out.window)
        passes, has_several = await read_passes(
            context, min(room, node.max_history_tokens or room), lists_calls=left_out.window is not None
        )
        if left_out.result_chars:
            passes = cut_each(passes, left_out.result_chars, but_newest=left_out.step != context.step.id)
        if left_out.window is not None:
            passes = cut_to_fit(context, passes, left_out.window)
        room = 0 if self._input.changes.messages else room - size(context, passes)
        summary, turns = await read_past_turns(context, room)
        kept = newest_turns(turns, left_out)
        history = messages_of(kept, left_out)
        if left_out.media:
            history, passes = [*map(without_media, history)], [*map(without_media, passes)]

        def dispensable() -> Dispensable:
            pin = context.head.pin
            can_shrink = history or has_several or longest_result(passes)
            return Dispensable(
                kept,
                has_media=any(attachments_of(one.content) for one in [*history, *passes]),
                has_summary=bool(summary or (pin and pin.memories)) and not left_out.summary,
                tokens=size(context, [*history, *passes]) if can_shrink else 0,
                result_chars=longest_result(passes),
            )

        self._dispensable = dispensable
        return summary, [*history, *given, *passes]

    async def after_refusal(self, refusal: Refusal, marks: Marks) -> Marks | None:
        return marks if await self._omissions.add_after(refusal, self._dispensable()) else None

    async def prompt(self, model: ModelSettings, marks: Marks) -> Prompt:
        context, node = self._context, self._context.node
        summary, conversation = await self._conversation()
        if (await self._omissions.current()).summary:
            summary, context = None, _without_memories(context)
        reply_format = "tags" if marks.without_response_format else node.reply_format
        system, self._slots = await system_prompt(
            context,
            node,
            self._offered,
            reply_format=reply_format,
            loaded=context.step.loaded,
            summary=summary,
            slots=self._slots,
        )
        options: Json = {}
        if self._offered and node.reply_format == "tools":
            options["tools"] = as_functions(self._offered)
        if reply_format == "structured" and takes_response_format(model):
            options["response_format"] = react.RESPONSE_FORMAT
        conversation = with_media_for(model, conversation)
        own = (context.ticket.crew, context.ticket.tenant_id, context.ticket.session_id, node.name)
        series = None if context.assignment.may_run_concurrently else own
        messages = for_provider(
            system, conversation, model_key(model), with_calls="tools" in options, series=series
        )
        return Prompt(messages, options)

    async def read_reply(self, reply: Reply) -> Entry[ModelRecord]:
        if reply.was_refused:
            refusal = refusal_in_reply(reply.model.name, reply.message)
            goes_again = await self._omissions.add_after(refusal, self._dispensable())
            raise UnusableReply(refused_to_answer(reply.model.name, reply.message), goes_again=goes_again)
        await self._omissions.warn()
        reader = ReplyReader(self._context, reply, self._offered, self._slots)
        entry = await reader.read()
        return with_slot_changes(entry, reader.slots)


def _without_memories(context: StepContext[ModelStep]) -> StepContext[ModelStep]:
    pin = context.head.pin and changed(context.head.pin, memories="")
    return dataclasses.replace(context, head=changed(context.head, pin=pin))


async def _record_transfer_replies(context: StepContext[ModelStep]) -> None:
    """Record each transfer's reply as that call's result, so that later passes read it like a tool's."""
    transfers = context.step.transfer_replies
    replies = await context.journal.read(list(transfers.values())) if transfers else {}
    for call, ref in transfers.items():
        text = cut(replies[ref].text, context.plan.limits.max_tool_result_chars) or "(no reply)"
        record = ValueRecord(**context.record_fields(), message=Message(role="tool", content=text))
        await context.save(Entry(record), under=call)


async def _fail_if_out_of_passes(context: StepContext[ModelStep]) -> None:
    step, node = context.step, context.node
    if step.failed_passes >= node.max_consecutive_errors:
        last = step.frame.child(step.number - 1)
        records = await context.journal.find([last, last.call(0)])
        cause = records[last].of_type(ModelRecord).correction or records[last.call(0)].text
        raise ModelOutputError(
            f'Agent "{node.name}" gave {step.failed_passes} replies in a row that could not be used.'
            f' The last was told: "{cut(cause, 500)}" Use a stronger model, allow it more tokens, or raise'
            " max_consecutive_errors.",
            agent=node.name,
        )
    if node.max_passes and step.passes_since_transfer >= node.max_passes:
        raise ReactMaxPassesError(
            f'Agent "{node.name}" used all of its {node.max_passes} passes without finishing.'
            " Raise max_passes.",
            agent=node.name,
            max_passes=node.max_passes,
        )

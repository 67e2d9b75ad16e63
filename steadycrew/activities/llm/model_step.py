"""`call_model`: one pass of an `llm` agent, from its prompt to the calls that its reply asks for."""

from __future__ import annotations

from steadycrew.activities.agents.history import read_history, size, window_of
from steadycrew.activities.agents.input import read_agent_input
from steadycrew.activities.calls.model_call import ModelCall, UnusableReply, make_model_call
from steadycrew.activities.calls.model_request import Prompt, Reply
from steadycrew.activities.context import StepContext, with_slot_changes
from steadycrew.activities.llm import react
from steadycrew.activities.llm.passes import read_passes
from steadycrew.activities.llm.prompts import as_functions, offered, system_prompt
from steadycrew.activities.llm.replies import ReplyReader
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, cut
from steadycrew.core.errors import ModelOutputError, ReactMaxPassesError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import ModelRecord, ValueRecord
from steadycrew.core.wire.steps import ModelStep
from steadycrew.core.wire.stored import Marks
from steadycrew.providers.media import with_media_for
from steadycrew.providers.messages import for_provider, model_key
from steadycrew.providers.options import takes_response_format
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
        # Tags and JSON aren't for people to read.
        streams=node.reply_format == "tools" and not (node.output_schema or context.assignment.withheld),
        visible=context.assignment.visible,
    )
    return await make_model_call(context, call)


class _Pass:
    def __init__(self, context: StepContext[ModelStep]) -> None:
        self._context = context
        self._offered = offered(context)
        # Read only if the prompt names a slot.
        self._slots: Slots | None = None

    async def prompt(self, model: ModelSettings, marks: Marks) -> Prompt:
        """The input is always sent. The remaining tokens go to the agent's own passes, then to history."""
        context, node = self._context, self._context.node
        agent_input = await read_agent_input(context)
        given = agent_input.messages(context.assignment.caller)
        room = min(window_of(context), marks.window or window_of(context)) - size(context, given)
        passes, has_several = await read_passes(context, min(room, node.max_history_tokens or room))
        room = 0 if agent_input.changes.messages else room - size(context, passes)
        summary, history = await read_history(context, room)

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
        conversation = with_media_for(model, [*history, *given, *passes])
        messages = for_provider(system, conversation, model_key(model), with_calls="tools" in options)
        return Prompt(messages, options, can_shrink=bool(history) or has_several)

    async def read_reply(self, reply: Reply) -> Entry[ModelRecord]:
        if reply.was_refused:
            said = cut(reply.text or str(reply.message.additional_kwargs.get("refusal") or ""), 500)
            ending = f": {said}" if said else "."
            raise UnusableReply(
                ModelOutputError(f"{reply.model.name} refused to answer{ending} Rephrase the request.")
            )
        reader = ReplyReader(self._context, reply, self._offered, self._slots)
        entry = await reader.read()
        return with_slot_changes(entry, reader.slots)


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

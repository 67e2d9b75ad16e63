"""Deciding what a model's reply means: an answer, calls to make, or something to correct."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from steadycrew.activities.agents.output import apply_slots, next_hop, structured
from steadycrew.activities.calls.model_call import model_record
from steadycrew.activities.calls.model_request import Reply
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm import react
from steadycrew.activities.llm.prompts import reachable
from steadycrew.activities.waiting.gates import approval_reason
from steadycrew.authoring.slots import Slots
from steadycrew.core import limits
from steadycrew.core.base import Json, as_text, changed, cut
from steadycrew.core.display import call_text
from steadycrew.core.errors import RoutingError, UsageError
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.plan import END_OF_TURN, ToolSpec
from steadycrew.core.wire.records import ModelRecord, Record, ValueRecord
from steadycrew.core.wire.results import ModelResult, PlannedCall
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import ModelStep
from steadycrew.crew.code.arguments import checked_arguments, defaults_of
from steadycrew.crew.code.json_arguments import decoded_arguments
from steadycrew.crew.compile.knowledge import load_order
from steadycrew.crew.compile.nodes import TRANSFER
from steadycrew.providers.messages import model_key, native_parts
from steadycrew.store.turn.journal import Entry

# What models write for `next_agent` when they mean nobody.
_NOBODY = ("", "none", "null", "end", "finish", END_OF_TURN)
_MOST_CALLS = 500


class _Declined(Exception):
    """The call is not made, and its message is the result that the model sees."""


class ReplyReader:
    """`read` makes the entry to record. Afterwards, `slots` has any changes to save along with it."""

    def __init__(
        self, context: StepContext[ModelStep], reply: Reply, offered: Sequence[ToolSpec], slots: Slots | None
    ) -> None:
        self.slots = slots
        self._context = context
        self._reply = reply
        self._offered = {spec.name: spec for spec in offered}
        self._thought = ""
        self._extra_records: dict[StepId, Record] = {}

    async def read(self) -> Entry[ModelRecord]:
        reply = self._reply
        if reply.was_truncated:
            return self._ask_to_correct(
                "Your reply was cut off by the token limit, so none of it was used. Reply more briefly.",
                keep=False,
            )
        if not reply.calls and not reply.text.strip():
            return self._ask_to_correct("Your reply was empty. Reply again.", keep=False)
        if len(reply.calls) > _MOST_CALLS:
            return self._ask_to_correct(
                f"Make at most {_MOST_CALLS} calls in one reply. None was made.", keep=False
            )
        calls = reply.calls
        if self._context.node.reply_format != "tools":
            try:
                action = react.parse(reply.text)
            except ValueError as error:
                return self._ask_to_correct(
                    f"Your reply can't be used: {error}. Reply again, in the format that you were given."
                )
            self._thought = action.thought or "(no thought)"
            calls = [ToolCall(id=f"action_{self._context.step.number}", name=action.name, args=action.params)]
        if calls:
            return await self._plan([self._decoded(call) for call in calls])
        try:
            return self._answer(reply.text, native=True)
        except _Declined as declined:
            return self._ask_to_correct(str(declined))

    def _decoded(self, call: ToolCall) -> ToolCall:
        """Done before the call is recorded, so that gates and approvers see what the tool will get."""
        spec = self._offered.get(call.name)
        if spec is None or (decoded := decoded_arguments(spec.parameters, call.args)) == call.args:
            return call
        # A tool may decode the text itself. One with no `args_schema` would get it unconverted.
        with contextlib.suppress(Exception, SystemExit):
            if spec.source and (tool := self._context.crew.tool(spec)).args_schema is not None:
                checked_arguments(tool, call.args)
                return call
        return changed(call, args=decoded)

    def _entry(self, result: ModelResult, **fields: Any) -> Entry[ModelRecord]:
        result = result.model_copy(update={"spend": self._reply.spend})
        fields.setdefault("draft", self._context.assignment.withheld)
        return Entry(
            model_record(self._context, self._reply, result=result, thought=self._thought, **fields),
            extra_records=self._extra_records,
        )

    def _as_message(self, calls: Sequence[ToolCall] = ()) -> Message:
        native = native_parts(self._reply.message, model_key(self._reply.model))
        return Message(
            role="assistant",
            content=self._reply.text,
            agent=self._context.agent,
            tool_calls=list(calls),
            native=native,
        )

    def _ask_to_correct(self, correction: str, *, keep: bool = True) -> Entry[ModelRecord]:
        said = self._as_message() if keep and self._reply.text.strip() else None
        return self._entry(ModelResult(text=correction, unusable=True), message=said, correction=correction)

    def _answer(
        self, text: str, *, native: bool = False, next_agent: str | None = None, details: Json | None = None
    ) -> Entry[ModelRecord]:
        context = self._context
        try:
            data = structured(context, text)
        except ValueError as error:
            raise _Declined(
                f"Your reply doesn't fit the schema: {error}. Reply with the JSON alone."
            ) from None
        message = context.reply(
            text if data is None else as_text(data), context.step.spend + self._reply.spend
        )
        if native and data is None:
            message = message.model_copy(update={"native": self._as_message().native})
        streamed = bool(message.text) and message.text == self._reply.shown_text
        result = ModelResult(end="reply", next_agent=next_agent)
        return self._entry(
            result,
            message=message,
            data=data,
            draft=context.reply_is_draft,
            details=details,
            streamed=streamed,
        )

    async def _plan(self, calls: list[ToolCall]) -> Entry[ModelRecord]:
        planned = []
        for index, call in enumerate(calls):
            made = self._context.step.id.call(index)
            try:
                if index in self._reply.faults:
                    raise _Declined(f"The call was not made: {self._reply.faults[index]}. Call it again.")
                if ending := await self._ending(call, alone=len(calls) == 1):
                    return ending
                planned.append(self._plan_call(call, made))
            except _Declined as declined:
                planned.append(
                    PlannedCall(kind="declined", name=cut(call.name, 100), summary=cut(str(declined), 300))
                )
                message = Message(role="tool", content=str(declined), is_error=True)
                self._extra_records[made] = ValueRecord(**self._context.record_fields(), message=message)
        return self._entry(ModelResult(calls=planned), message=self._as_message(calls))

    async def _ending(self, call: ToolCall, *, alone: bool) -> Entry[ModelRecord] | None:
        """The entry that ends the agent's work, if that is what the call asks for."""
        supervises = self._context.node.role == "supervisor"
        decides = call.name == "decide" and call.name in self._offered
        named = str(call.args.get("next_agent") or "").strip()
        nobody = (*_NOBODY, self._context.agent.lower())
        to_nobody = named.lower() in nobody and named not in self._context.node.targets
        completes = call.name == "complete" and call.name in self._offered
        if not (completes or (decides and to_nobody) or (supervises and call.name == "finish")):
            return None
        if not alone:
            raise _Declined(f"Call {call.name} by itself, once the other calls have returned.")
        content = as_text(call.args.get("content") or "") if call.name != "finish" else ""
        if completes and content.strip():
            onward = None if to_nobody and named != END_OF_TURN else named
            return await self._complete(content, call.args, onward)
        if content.strip():
            return self._answer(content)
        if completes or not self._context.step.can_finish:
            raise _Declined(
                "There is no reply to deliver yet. Give your own answer, or hand the task to an agent."
            )
        if self._context.node.output_schema:
            raise _Declined("Give the final reply yourself, as JSON that fits the schema.")
        return self._entry(ModelResult(text="finish", end="finish"))

    async def _complete(self, content: str, args: Json, named: str | None) -> Entry[ModelRecord]:
        values, tiers = args.get("slots_update") or {}, args.get("slots_tier") or {}
        try:
            if not (isinstance(values, dict) and isinstance(tiers, dict)):
                raise UsageError("slots_update and slots_tier must be objects.")
            next_agent = next_hop(self._context, named) if named else None
            slots = await self._context.slots()
            apply_slots(slots, values, tiers)
        except (RoutingError, UsageError) as error:
            raise _Declined(error.message) from None
        if self._context.assignment.entry_record:  # Middleware sees the updates first.
            return self._answer(
                content, next_agent=next_agent, details={"slots_update": values, "slots_tier": tiers}
            )
        entry = self._answer(content, next_agent=next_agent)
        self.slots = slots
        return entry

    def _plan_call(self, call: ToolCall, made: StepId) -> PlannedCall:
        context = self._context
        if call.name == "decide" and call.name in self._offered:
            return self._transfer(str(call.args["next_agent"]).strip(), call.args.get("content"), made)
        if call.name.startswith(TRANSFER):
            return self._transfer(call.name.removeprefix(TRANSFER), call.args.get("task"), made)
        if call.name not in self._offered:
            raise _Declined(
                f'There is no tool "{call.name:.100}".'
                + (nearest(call.name, self._offered) or " You have no tools.")
            )
        if call.name == "request_slot":
            return self._knowledge(call.args)
        spec = self._offered[call.name]
        if missing := [name for name in spec.required if name not in call.args]:
            raise _Declined(f'The call was not made: {call.name} needs the parameter "{missing[0]}".')
        defaults = defaults_of(spec.parameters)
        gated = (
            approval_reason(context, context.plan, call.name, defaults | call.args, spec.source) is not None
        )
        return PlannedCall(name=call.name, summary=call_text(call.name, call.args, 60, 240), gated=gated)

    def _transfer(self, target: str, task: Any, made: StepId) -> PlannedCall:
        context = self._context
        if target == context.assignment.caller:
            raise _Declined(f"{target} is waiting for your reply. Give your reply, and it goes there.")
        if target not in reachable(context):
            raise _Declined(f'You can\'t hand work to "{target:.100}".' + nearest(target, reachable(context)))
        if len(context.chain) >= limits.DELEGATION_DEPTH:
            raise _Declined(
                f"The work has been handed on {limits.DELEGATION_DEPTH} times already. Do it yourself."
            )
        text = as_text(task or "")
        self._extra_records[made.task] = ValueRecord(
            **context.record_fields(), message=Message(role="assistant", content=text)
        )
        return PlannedCall(kind="transfer", name=target, summary=cut(text, 300))

    def _knowledge(self, args: Json) -> PlannedCall:
        known, given = self._context.node.knowledge, args.get("slots") or args.get("slot") or []
        wanted = [str(name) for name in given] if isinstance(given, list) else [str(given)]
        for name in wanted or [""]:
            if name not in known:
                raise _Declined(f'There is no knowledge "{name:.100}".' + nearest(name, known))
        order = load_order(known, wanted)
        return PlannedCall(
            kind="knowledge", name="request_slot", summary=f"load {', '.join(wanted)}", modules=order
        )

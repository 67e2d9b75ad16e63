"""`step_graph`: one superstep of a graph, which is one round of the nodes that are ready to run.

A graph that would behave differently if it were stopped after each superstep is run to its end in one step.
"""

from __future__ import annotations

from typing import Any

from langgraph.channels import UntrackedValue
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from steadycrew import compat
from steadycrew.activities.agents.output import apply_slots, next_hop, structured
from steadycrew.activities.calls.model_call import count_failure
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.checkpointer import RedisCheckpointer, Writes
from steadycrew.activities.langgraph.custom_agent import CustomAgent
from steadycrew.activities.langgraph.custom_events import CustomEvents
from steadycrew.activities.langgraph.graph_agent import POSITION, RUN, GraphAgent
from steadycrew.activities.langgraph.interception.recorder import intercepting
from steadycrew.activities.langgraph.pauses import Pauses, Stopped
from steadycrew.activities.langgraph.recording.models import provider_failure
from steadycrew.activities.langgraph.recording.step_calls import StepCalls
from steadycrew.activities.langgraph.recording.step_recorder import StepRecorder
from steadycrew.activities.langgraph.recording.tally import StepTally, step_limit
from steadycrew.activities.langgraph.settings import runtime_context
from steadycrew.activities.postponing import (
    Abandoned,
    Postponement,
    RetryLater,
    WaitForAny,
)
from steadycrew.activities.threads import NoThread
from steadycrew.activities.user_code import blamed, runnable_config, user_code
from steadycrew.authoring.agents import AgentResponse
from steadycrew.authoring.context import using_tool_context
from steadycrew.core.base import as_text
from steadycrew.core.errors import AgentError, RetryableToolError, SteadycrewError
from steadycrew.core.secrets import describe
from steadycrew.core.wire import facts
from steadycrew.core.wire.records import GraphRecord, ReplyDetails
from steadycrew.core.wire.results import GraphResult
from steadycrew.core.wire.steps import GraphStep
from steadycrew.providers.errors import Failure
from steadycrew.store.turn.journal import Entry, lost
from steadycrew.store.turn.mirror import Mirror
from steadycrew.store.turn.ordered import OrderedHash
from steadycrew.turns.forks.graphs import keep_first_state

_TIDY_EVERY = 10


async def step_graph(context: StepContext[GraphStep]) -> GraphRecord:
    slots = await context.slots()
    agent = (CustomAgent if context.node.role == "custom" else GraphAgent)(context, slots)
    tally = await StepTally.load(context)
    calls = StepCalls(context, context.step.frame, slots, tally, streams=agent.streams, visible=agent.visible)
    with using_tool_context(context.tool_context(context.step.id, slots)):
        async with agent.open_graph() as graph:
            return await _GraphStep(context, agent, graph, calls, tally).run()


def _can_be_stepped(graph: Pregel[Any], max_steps: int) -> bool:
    """Not if it uses what each `ainvoke` resets: untracked channels, managed values or a recursion limit."""
    builder = getattr(graph, "builder", None)
    untracked = any(isinstance(channel, UntrackedValue) for channel in graph.channels.values())
    has_low_limit = compat.recursion_limit(graph) < min(max_steps, 1000)
    return builder is not None and not (untracked or builder.managed or has_low_limit)


class _GraphStep:
    def __init__(
        self,
        context: StepContext[GraphStep],
        agent: GraphAgent,
        graph: Pregel[Any],
        calls: StepCalls,
        tally: StepTally,
    ) -> None:
        self._context = context
        self._agent = agent
        self._calls = calls
        self._tally = tally
        step, ticket, blocking = context.step, context.ticket, context.runtime.loops.run_blocking
        self._thread = agent.thread_id
        self._run = f"{step.turn}/{ticket.created_at}/{step.frame}"
        self._saver = RedisCheckpointer(
            Mirror(self._checkpoints),
            blocking,
            self._before_saving,
            calls.namespaces.saved,
        )
        self._events = CustomEvents(calls)
        self._graph = graph.copy({"checkpointer": self._saver, "store": graph.store or agent.store})
        # What a factory opens for a graph, such as a connection, has to last from one superstep to the next.
        self._stepped = _can_be_stepped(graph, context.plan.limits.max_steps) and not agent.factory
        self._config = runnable_config(context, **{RUN: self._run, POSITION: context.position})
        self._config["configurable"] = agent.settings(graph)

    async def _before_saving(self, task_id: str | None, writes: Writes) -> None:
        # A node that has been saved won't run again, so a crash after that would lose its events.
        await self._events.flush()
        await self._calls.before_saving(task_id, writes)

    def _checkpoints(self) -> OrderedHash:
        context = self._context
        if self._agent.in_session:
            return context.store.session(context.ticket).checkpoints(context.agent, context.lease)
        return context.turn.checkpoints(context.lease)

    async def _snapshot(self) -> StateSnapshot:
        return await self._graph.aget_state(self._config, subgraphs=True)

    async def run(self) -> GraphRecord:
        await self._saver.load(self._thread, claim=self._agent.in_session)
        context, tally, before = self._context, self._tally, await self._snapshot()
        # The state may be left from an earlier turn of the session.
        started = (before.metadata or {}).get(RUN) == self._run
        if not started and context.step.number > 1:
            raise lost(context.step.turn, f'the state of the graph of "{context.agent}"')
        try:
            after = await self._advance(before) if started else await self._begin(before)
            response = None if after.tasks else await self._response(after)
        except Stopped as stopped:
            return await self._finish(AgentResponse(context.agent, str(stopped)), "", checked=False)
        except Postponement:
            await tally.save()
            raise
        ran = _names(before) if started else context.node.first_nodes
        if response:
            return await self._finish(response, ran)
        # Old checkpoints can go only between supersteps. A node that is under way needs those of its
        # subgraphs, and a breakpoint after a node is found from the checkpoint before.
        between = self._stepped and _number(after) > _number(before) and not self._graph.interrupt_after_nodes
        if between and context.step.number % _TIDY_EVERY == 0:
            await self._saver.tidy(self._thread)
        result = GraphResult(
            text=f"ran {ran}", next_nodes=_names(after), steps=tally.steps, spend=tally.spend
        )
        return await context.save(
            Entry(GraphRecord(**context.record_fields(), node=ran, result=result)), self._agent.slots
        )

    async def _response(self, last: StateSnapshot) -> AgentResponse:
        with user_code(self._context, f'The output of "{self._context.agent}"'):
            return await self._agent.response(self._graph, last.values)

    async def _begin(self, before: StateSnapshot) -> StateSnapshot:
        context = self._context
        if self._agent.in_session:  # A fork needs this state, and the session will soon have pruned it.
            frame, is_empty = context.step.frame, not before.metadata
            await keep_first_state(context.store, context.head, context.agent, frame, is_empty=is_empty)
        if before.tasks:
            # The last turn ended halfway, and LangGraph is about to drop what its nodes had written. Reading
            # the checkpoint by its id leaves those writes out here too.
            before = await self._graph.aget_state(before.config)
        with user_code(self._context, f'The map_input of "{self._context.agent}"'):
            given = await self._agent.input(self._graph, before)
        # Taking the input in makes two checkpoints.
        return await self._raise_if_stopped(await self._invoke(given, _number(before) + 2))

    async def _advance(self, before: StateSnapshot) -> StateSnapshot:
        if not before.tasks:  # The graph had ended, and its worker died before it recorded that.
            return before
        pauses = Pauses(self._context, self._graph)
        given = await pauses.resumption(before)
        if pauses.blocked:
            raise WaitForAny(pauses.approvals)
        if pauses.resumes:
            self._tally.before_resuming = self._tally.supersteps
        return await self._raise_if_stopped(await self._invoke(given, _number(before)))

    async def _raise_if_stopped(self, after: StateSnapshot) -> StateSnapshot:
        """Raise whatever keeps the step from being done: an error, a retry, a timer or open waits."""
        stops, pauses = self._calls.stops, Pauses(self._context, self._graph)
        # Waits come last, since those of all the nodes are waited for together.
        others = [stop for stop in stops if not isinstance(stop, WaitForAny)]
        for kind in (SteadycrewError, RetryLater, Postponement):
            if stop := next((stop for stop in others if isinstance(stop, kind)), None):
                await self._calls.exceptions.step_ended_by(stop, from_provider=False)
                raise stop
        awaited = [one for stop in stops if isinstance(stop, WaitForAny) for one in stop.awaited]
        hidden = not stops and await pauses.note_hidden(after, self._calls)
        if not (awaited or hidden or _is_midway(after) or (after.tasks and not self._stepped)):
            return after
        await pauses.resumption(after)
        if awaited or pauses.approvals:
            raise WaitForAny([*awaited, *pauses.approvals])
        return after

    def _supersteps_allowed(self) -> int:
        """LangGraph counts anew in each `ainvoke`, so what earlier ones have used is taken off here."""
        step, tally, own_limit = self._context.step, self._tally, compat.recursion_limit(self._graph)
        used = step.number - 1 if self._stepped else tally.supersteps - tally.before_resuming
        left, own_left = step.steps_left - tally.supersteps, own_limit * (step.epoch + 1) - used
        if left <= 0 or own_left <= 0:
            raise step_limit(self._context)
        # LangGraph needs one superstep more, to see that the graph has ended.
        return min(left + 1, own_limit, own_limit if self._stepped else own_left)

    async def _invoke(self, given: Any, start: int) -> StateSnapshot:
        context, calls, limit = self._context, self._calls, self._supersteps_allowed()
        try:
            settings = compat.with_stream_writer(
                self._config["configurable"], self._events.write, self._graph.store
            )
            with intercepting(StepRecorder(calls)):
                await self._graph.ainvoke(
                    given,
                    {**self._config, "configurable": settings, "recursion_limit": limit},
                    context=runtime_context(self._graph, context.ticket.context),
                    durability="sync",
                    interrupt_after="*" if self._stepped else None,
                )
                await calls.drain()
        except (Exception, SystemExit, Abandoned) as error:
            await calls.drain()
            if not calls.stops:
                raise await self._as_step_error(error) from None
        finally:
            await calls.close()
        after = await self._snapshot()
        self._tally.supersteps += max(0, _number(after) - start)
        return after

    async def _as_step_error(self, error: BaseException) -> Exception:
        context = self._context
        if isinstance(error, GraphRecursionError):
            return step_limit(context)
        if refused := self._calls.exceptions.refusal_behind(error):
            # The next step of a pipeline would take such a reply for the result of the work.
            assigned = context.assignment
            is_read = assigned.visible or assigned.caller or (assigned.root and not context.node.targets)
            return Stopped(refused) if is_read else AgentError(f'Agent "{context.agent}": {refused}')
        failure = provider_failure(self._calls, error)
        await self._calls.exceptions.step_ended_by(error, from_provider=failure is not None)
        if await self._calls.earlier_turns.leave_more_out_after(error):
            return RetryLater(f"{context.agent}: its model refused a request", 0)
        if isinstance(error, RetryableToolError | NoThread):
            final = AgentError(
                f'Agent "{context.agent}" failed on every attempt. The last: {describe(error)}'
            )
            failure = Failure(context.agent, final, describe(error), transient=True)
        if failure:
            _, marks = await context.look_up(context.step.id)
            return await count_failure(
                context, TextStream(context, context.step.id, marks, enabled=False, visible=False), [failure]
            )
        return (
            error
            if isinstance(error, SteadycrewError | Postponement)
            else blamed(context, f'Agent "{context.agent}"', error)
        )

    async def _finish(self, response: AgentResponse, ran: str, *, checked: bool = True) -> GraphRecord:
        context = self._context
        try:
            data = structured(context, response.content, response.data) if checked else None
        except ValueError as error:
            raise AgentError(
                f'The output of "{context.agent}" doesn\'t fit its output_type: {error}.'
            ) from None
        details = ReplyDetails(withheld=context.assignment.withheld)
        if context.assignment.entry_record:  # Middleware sees the updates first.
            details = ReplyDetails(
                withheld=details.withheld,
                slots_update=response.slots_update,
                slots_tier=response.slots_tier,
                token_usage=response.token_usage,
            )
        else:
            apply_slots(self._agent.slots, response.slots_update, response.slots_tier)
        text = response.content or ("" if data is None else as_text(data))
        message = context.reply(text, context.step.spend + self._tally.spend)
        if response.token_usage:
            message.response_metadata["token_usage"] = response.token_usage
        result = GraphResult(
            end="reply",
            ref=context.step.id,
            next_agent=next_hop(context, response.next_agent),
            steps=self._tally.steps,
            spend=self._tally.spend,
        )
        streamed = facts.streamed_text(context.step.frame, text)
        record = GraphRecord(
            **context.record_fields(),
            node=ran,
            message=message if text else None,
            data=data,
            details=details,
            draft=context.reply_is_draft,
            streamed=context.assignment.visible and await context.journal.is_set(streamed),
            result=result,
        )
        if self._agent.in_session and checked:
            await self._saver.tidy(self._thread)
        record = await context.save(Entry(record), self._agent.slots)
        if not self._agent.in_session:
            await self._saver.adelete_thread(self._thread)
        return record


def _is_midway(snapshot: StateSnapshot) -> bool:
    """Whether a node has begun and paused, by itself or inside a subgraph."""
    return any(
        task.interrupts or (isinstance(task.state, StateSnapshot) and task.state.tasks)
        for task in snapshot.tasks
    )


def _names(snapshot: StateSnapshot) -> str:
    return ", ".join(dict.fromkeys(task.name for task in snapshot.tasks))


def _number(snapshot: StateSnapshot) -> int:
    return int((snapshot.metadata or {}).get("step", -2))

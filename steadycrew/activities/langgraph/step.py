"""`step_graph`: one superstep of a graph, or all of it where stepping would change what it means."""

from __future__ import annotations

from typing import Any

from langgraph.channels import UntrackedValue
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from steadycrew.activities.agent_output import apply_slots, next_hop, structured
from steadycrew.activities.agent_state import blamed, runnable_config, user_code
from steadycrew.activities.calls.model_call import count_failure
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.agents import POSITION, RUN, CustomAgent, GraphAgent
from steadycrew.activities.langgraph.checkpointer import RedisCheckpointer
from steadycrew.activities.langgraph.interception.models import intercepting
from steadycrew.activities.langgraph.pauses import Pauses, Stopped
from steadycrew.activities.langgraph.recording.call_names import OURS
from steadycrew.activities.langgraph.recording.models import provider_failure, streamed_fact
from steadycrew.activities.langgraph.recording.step_calls import GraphCalls
from steadycrew.activities.langgraph.recording.tally import Tally, step_limit
from steadycrew.activities.langgraph.store import RedisItems
from steadycrew.activities.postponing import Abandoned, Again, Asking, Detour, Waiting
from steadycrew.activities.providers.errors import Failure
from steadycrew.activities.threads import NoThread
from steadycrew.authoring.agents import AgentResponse
from steadycrew.authoring.context import using_tool_context
from steadycrew.core.base import as_text
from steadycrew.core.errors import AgentError, RetryableToolError, SteadycrewError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.protocol import GraphStep, Result
from steadycrew.core.wire.records import Record
from steadycrew.store.ordered import OrderedHash
from steadycrew.store.turn.journal import Entry, lost

_TIDY_EVERY = 10


async def step_graph(context: StepContext[GraphStep]) -> Record:
    slots = await context.slots()
    agent = (CustomAgent if context.node.role == "custom" else GraphAgent)(context, slots)
    if agent.in_session:
        await context.store.session(context.ticket).claim_checkpoints(context.agent, context.lease)
    tally = await Tally.load(context)
    calls = GraphCalls(
        context, context.step.frame, slots, tally, streams=agent.streams, visible=agent.visible
    )
    with using_tool_context(context.tool_context(context.step.id, slots)):
        return await _GraphStep(context, agent, calls, tally).run()


def _can_be_stepped(graph: Pregel[Any], max_steps: int) -> bool:
    """Each invocation starts untracked channels, managed values and the recursion limit afresh."""
    builder = getattr(graph, "builder", None)
    untracked = any(isinstance(channel, UntrackedValue) for channel in graph.channels.values())
    own_limit = (graph.config or {}).get("recursion_limit", max_steps)
    return builder is not None and not (untracked or builder.managed or own_limit < min(max_steps, 1000))


class _GraphStep:
    def __init__(
        self, context: StepContext[GraphStep], agent: GraphAgent, calls: GraphCalls, tally: Tally
    ) -> None:
        self._context = context
        self._agent = agent
        self._calls = calls
        self._tally = tally
        step, ticket, blocking = context.step, context.ticket, context.runtime.run_blocking
        self._thread = f"{ticket.session_id}/{context.agent}" if agent.in_session else step.frame
        self._run = f"{step.turn}/{ticket.created_at}/{step.frame}"
        self._saver = RedisCheckpointer(
            self._checkpoints,
            blocking,
            calls.before_saving,
            calls.namespaces.saved,
        )
        graph = agent.graph()
        items = graph.store or RedisItems(lambda: context.store.session(ticket).items, blocking)
        self._graph = graph.copy({"checkpointer": self._saver, "store": items})
        self._stepped = _can_be_stepped(graph, context.plan.limits.max_steps)
        self._config = runnable_config(
            context, **{RUN: self._run, POSITION: context.head.pin.position if context.head.pin else 0}
        )
        identity = ticket.model_dump(include={"session_id", "user_id", "tenant_id"})
        self._config["configurable"] = {"thread_id": self._thread, OURS: True, **identity}

    def _checkpoints(self) -> OrderedHash:
        context = self._context
        if self._agent.in_session:
            return context.store.session(context.ticket).checkpoints(context.agent, context.lease)
        return context.turn.checkpoints(context.lease)

    async def _snapshot(self) -> StateSnapshot:
        return await self._graph.aget_state(self._config, subgraphs=True)

    async def run(self) -> Record:
        context, tally, before = self._context, self._tally, await self._snapshot()
        started = (before.metadata or {}).get(RUN) == self._run
        if not started and context.step.number > 1:
            raise lost(context.step.turn, f'the state of the graph of "{context.agent}"')
        try:
            after = await self._advance(before) if started else await self._begin(before)
        except Stopped as stopped:
            return await self._finish(AgentResponse(context.agent, str(stopped)), "", checked=False)
        except Detour:
            await tally.save()
            raise
        ran = _names(before) if started else context.node.first_nodes
        if not after.tasks:
            with user_code(context, f'The output of "{context.agent}"'):
                response = await self._agent.response(self._graph, after.values)
            return await self._finish(response, ran)
        # Only between supersteps: a node that is under way needs the checkpoints of its subgraphs.
        between = self._stepped and _number(after) > _number(before) and not self._graph.interrupt_after_nodes
        if between and context.step.number % _TIDY_EVERY == 0:
            await self._saver.tidy(self._thread)
        result = Result(text=f"ran {ran}", next_nodes=_names(after), steps=tally.steps, spend=tally.spend)
        return await context.save(
            Entry(context.new_record("graph", node=ran, result=result)), self._agent.slots
        )

    async def _begin(self, before: StateSnapshot) -> StateSnapshot:
        if before.tasks:  # The last turn ended halfway. What its nodes had written is about to be dropped.
            before = await self._graph.aget_state(before.config)
        with user_code(self._context, f'The map_input of "{self._context.agent}"'):
            given = await self._agent.input(self._graph, before)
        # Taking the input in makes two checkpoints.
        return await self._settle(await self._invoke(given, _number(before) + 2))

    async def _advance(self, before: StateSnapshot) -> StateSnapshot:
        if not before.tasks:  # It had ended when its worker died.
            return before
        pauses = Pauses(self._context, self._graph)
        given = await pauses.resumption(before)
        if pauses.blocked:
            raise Asking(pauses.asks)
        return await self._settle(await self._invoke(given, _number(before)))

    async def _settle(self, after: StateSnapshot) -> StateSnapshot:
        """Raise whatever keeps the step from being done: an error, a retry, a wait or open approvals."""
        stops, pauses = self._calls.stops, Pauses(self._context, self._graph)
        for kinds in (SteadycrewError, Again, Waiting):
            if stop := next((stop for stop in stops if isinstance(stop, kinds)), None):
                await self._calls.raised.ended_step(stop, from_provider=False)
                raise stop
        asks = [ask for stop in stops if isinstance(stop, Asking) for ask in stop.asks]
        hidden = not stops and await pauses.note_hidden(after, self._calls)
        if not (asks or hidden or _is_midway(after) or (after.tasks and not self._stepped)):
            return after
        await pauses.resumption(after)
        if asks or pauses.asks:
            raise Asking([*asks, *pauses.asks])
        return after

    async def _invoke(self, given: Any, start: int) -> StateSnapshot:
        context, calls = self._context, self._calls
        left = context.step.steps_left - self._tally.supersteps
        if left <= 0:
            raise step_limit(context)
        # LangGraph needs one more to see that the graph has ended.
        limit = min(left + 1, (self._graph.config or {}).get("recursion_limit", left + 1))
        try:
            with intercepting(calls):
                await self._graph.ainvoke(
                    given,
                    {**self._config, "recursion_limit": limit},
                    context=self._agent.runtime_context(self._graph),
                    durability="sync",
                    interrupt_after="*" if self._stepped else None,
                )
                await calls.drain()
        except (Exception, SystemExit, Abandoned) as error:
            await calls.drain()
            if not calls.stops:
                raise await self._explained(error) from None
        finally:
            await calls.close()
        after = await self._snapshot()
        self._tally.supersteps += max(0, _number(after) - start)
        return after

    async def _explained(self, error: BaseException) -> Exception:
        context = self._context
        if isinstance(error, GraphRecursionError):
            return step_limit(context)
        failure = provider_failure(self._calls, error)
        await self._calls.raised.ended_step(error, from_provider=failure is not None)
        if isinstance(error, RetryableToolError | NoThread):
            final = AgentError(
                f'Agent "{context.agent}" failed on every attempt. The last: {describe(error)}'
            )
            failure = Failure(context.agent, final, describe(error), passing=True)
        if failure:
            _, marks = await context.look_up(context.step.id)
            return await count_failure(
                context, TextStream(context, context.step.id, marks, enabled=False, visible=False), [failure]
            )
        return (
            error
            if isinstance(error, SteadycrewError | Detour)
            else blamed(context, f'Agent "{context.agent}"', error)
        )

    async def _finish(self, response: AgentResponse, ran: str, *, checked: bool = True) -> Record:
        context = self._context
        try:
            data = structured(context, response.content, response.data) if checked else None
        except ValueError as error:
            raise AgentError(
                f'The output of "{context.agent}" doesn\'t fit its output_type: {error}.'
            ) from None
        extra: dict[str, Any] = {"muted": True} if context.assignment.muted else {}
        if context.assignment.entered:  # Middleware sees the updates first.
            extra |= {
                "slots_update": response.slots_update,
                "slots_tier": response.slots_tier,
                "token_usage": response.token_usage,
            }
        else:
            apply_slots(self._agent.slots, response.slots_update, response.slots_tier)
        text = response.content or ("" if data is None else as_text(data))
        message = context.reply(text, context.step.spend + self._tally.spend)
        if response.token_usage:
            message.response_metadata["token_usage"] = response.token_usage
        next_agent = next_hop(context, response.next_agent)
        record = context.new_record(
            "graph",
            node=ran,
            message=message if text else None,
            data=data,
            extra=extra,
            draft=context.drafts,
            streamed=context.assignment.visible
            and bool((await context.journal.recall(streamed_fact(context.step.frame, text)))[0]),
            result=Result(
                end="reply",
                ref=context.step.id,
                next_agent=next_agent,
                steps=self._tally.steps,
                spend=self._tally.spend,
            ),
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

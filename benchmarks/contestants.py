"""Each way to run the job. `prepare` does what isn't timed, and returns the turn to time."""

import uuid
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import temporalio.client
import temporalio.worker
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from temporalio.langgraph import LangGraphPlugin

from benchmarks.graph import BareTurn, PluginTurn, job_graph, nothing
from benchmarks.job import KILOBYTE, InstantModel, request
from steadycrew import Client, Worker, load_crew

# A turn returns its workflow's id.
Turn = Callable[[], Awaitable[str]]

CREW = """
name: {name}
agents:
  supervisor: {{type: supervisor, system_prompt: Route}}
  worker: {{system_prompt: Work, tools: [benchmarks.job:fetch], return_direct: true}}
limits: {{max_steps: 6000}}
"""
GRAPH_CREW = """
name: {name}
agents:
  job: {{type: graph, graph: "benchmarks.graph:job_graph"}}
"""
LOCAL_STEPS = "execution: {local_steps: true}"
# The peers run without Temporal's sandbox too, which makes them faster.
_RUNNER = temporalio.worker.UnsandboxedWorkflowRunner()


class Contestant(Protocol):
    name: str

    async def prepare(self, earlier: int = 0, rounds: int = 1) -> Turn: ...


def _messages(earlier: int, rounds: int) -> list[dict[str, Any]]:
    past = [{"role": role, "content": KILOBYTE} for role in ("user", "assistant")] * (earlier // 2)
    return [*past, {"role": "user", "content": request(rounds)}]


class Steadycrew:
    def __init__(self, client: Client, *, local: bool) -> None:
        self.name = "steadycrew, local steps" if local else "steadycrew"
        self.crew = "bench-local" if local else "bench"
        self._client = client
        self._crew_file = CREW
        self._execution = LOCAL_STEPS if local else ""
        self._sessions: dict[int, str] = {}

    async def start(self, stack: AsyncExitStack, folder: Path, temporal: str, redis: str) -> None:
        file = folder / f"{self.crew}.yaml"
        file.write_text(self._crew_file.format(name=self.crew) + self._execution)
        await stack.enter_async_context(
            Worker(load_crew(file, model=InstantModel()), temporal=temporal, redis=redis)
        )

    async def turn(self, session: str | None, rounds: int) -> str:
        result = await (await self._client.send(self.crew, request(rounds), session_id=session)).result()
        assert result.output == KILOBYTE and result.usage.tool_calls == rounds
        return result.turn_id

    async def session_of(self, turns: int) -> str:
        session = str(uuid.uuid4())
        for _ in range(turns):
            await self.turn(session, 0)
        return session

    async def prepare(self, earlier: int = 0, rounds: int = 1) -> Turn:
        """Timed turns join the one long session, whose window keeps what a model sees near `earlier`."""
        if earlier and earlier not in self._sessions:
            self._sessions[earlier] = await self.session_of(earlier // 2)
        return partial(self.turn, self._sessions.get(earlier), rounds)


class SteadycrewGraph(Steadycrew):
    """The plugin's own graph, unchanged, as a graph agent."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, local=False)
        self.name, self.crew, self._crew_file = "steadycrew, graph agent", "bench-graph", GRAPH_CREW


class OnTemporal:
    def __init__(self, temporal: temporalio.client.Client, *, plugin: bool) -> None:
        self.name = "temporalio-langgraph" if plugin else "bare activities"
        self._temporal = temporal
        self._plugin = plugin

    async def start(self, stack: AsyncExitStack) -> None:
        parts: dict[str, Any] = {"workflows": [BareTurn], "activities": [nothing]}
        if self._plugin:
            parts = {"workflows": [PluginTurn], "plugins": [LangGraphPlugin(graphs={"job": job_graph()})]}
        worker = temporalio.worker.Worker(
            self._temporal, task_queue=self.name, workflow_runner=_RUNNER, **parts
        )
        await stack.enter_async_context(worker)

    async def prepare(self, earlier: int = 0, rounds: int = 1) -> Turn:
        kind, arguments = ("PluginTurn", [_messages(earlier, rounds)]) if self._plugin else ("BareTurn", [])

        async def turn() -> str:
            workflow_id = str(uuid.uuid4())
            answer = await self._temporal.execute_workflow(
                kind, args=arguments, id=workflow_id, task_queue=self.name
            )
            assert answer == (KILOBYTE if self._plugin else None)
            return workflow_id

        return turn


class OnPostgres:
    name = "LangGraph on PostgreSQL"

    async def start(self, stack: AsyncExitStack, url: str) -> None:
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        saver = AsyncPostgresSaver(
            await stack.enter_async_context(AsyncConnectionPool(url, max_size=20, kwargs=options, open=False))
        )
        await saver.setup()
        self._graph = job_graph().compile(checkpointer=saver)

    async def prepare(self, earlier: int = 0, rounds: int = 1) -> Turn:
        thread = str(uuid.uuid4())
        config: Any = {"configurable": {"thread_id": thread}}
        *past, message = _messages(earlier, rounds)
        if past:
            await self._graph.aupdate_state(config, {"messages": past}, as_node="tool")

        async def turn() -> str:
            state = await self._graph.ainvoke({"messages": [message]}, config, durability="sync")
            assert state["messages"][-1]["content"] == KILOBYTE
            return thread

        return turn

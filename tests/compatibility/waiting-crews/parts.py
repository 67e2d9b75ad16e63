"""The crews' code. It runs on every release, so it uses the public API alone."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from ledger import note

import steadycrew
from steadycrew import AgentMiddleware, AgentResponse, BaseAgent, errors, tool_context


class OutOfStockError(Exception):
    pass


@dataclass
class Parcel:
    order: int


@tool
def look_up(order: int) -> str:
    """Look an order up."""
    note(f"look_up {order}")
    return f"found {order}"


@tool
def refund(order: int) -> str:
    """Refund an order."""
    note(f"refund {order}", key=tool_context().idempotency_key)
    return f"refunded {order}"


class Signing(AgentMiddleware):
    async def before_invoke(self, agent_name, state, config):
        note("before_invoke")
        return {**state, "signature": f"Yours, {agent_name}"}

    async def after_invoke(self, agent_name, state, response, config):
        return replace(response, content=f"{response.content}. {state['signature']}")


def looping(model):
    return create_agent(model, [look_up, refund])


# Exceptions and objects are stored with the path of their class's module. If that path leads nowhere later,
# nothing is raised: the exception comes back as a RuntimeError, and the object as a dict.

# One of the crew's own, one of Python's, and some of steadycrew's.
ERRORS = {
    "OutOfStockError": OutOfStockError,
    "KeyError": KeyError,
    **{
        name: getattr(errors, name)
        for name in ("SteadycrewError", "AccessError", "LimitError", "NotFoundError", "VerificationError")
    },
}


def objects():
    time = datetime(2025, 1, 1, tzinfo=UTC)
    ids = {"crew": "c", "turn_id": "t", "session_id": "s"}
    message = steadycrew.Message(role="assistant", tool_calls=[{"id": "1", "name": "refund"}])
    turn = steadycrew.Turn(
        **ids,
        status="failed",
        started_at=time,
        steps=[{"index": 0, "id": "1", "kind": "model"}],
        error={"type": "AgentError", "message": "No"},
    )
    commit = steadycrew.Commit(key=ids, position=0, turn_id="t", status="completed", messages=[])
    return [
        Parcel(7),
        AgentResponse("keeper", "Kept", data={"order": 7}),
        Teller.config,
        steadycrew.Approval(**ids, id="a", kind="tool", created_at=time, expires_at=time),
        steadycrew.AuditEvent(**ids, time=time, step="1", decision="allow"),
        steadycrew.Event(type="text", text="Hi"),
        steadycrew.Memory(key="pet", value="a cat", created_at=time),
        steadycrew.Page(items=[1]),
        steadycrew.Session(crew="c", session_id="s"),
        steadycrew.Slot(key="language", value="French"),
        steadycrew.Usage(model_calls=1),
        *(message, message.tool_calls[0]),
        *(turn, turn.steps[0], turn.error),
        *(commit, commit.key),
    ]


@tool
def throw(name: str) -> str:
    """Raise an exception."""
    note(f"throw {name}")
    raise ERRORS[name]("No")


@tool
def fetch() -> AgentResponse:
    """Return an object."""
    note("fetch")
    return AgentResponse("fetch", "Fetched")


def careful(model):
    """One node, which runs again from its first line once the refund is approved."""

    async def work(state):
        seen = [(await model.ainvoke("Say something")).text]
        try:
            await model.ainvoke("Say something that the provider refuses")
        except errors.ModelError:
            seen.append("ModelError")
        seen += [await look_up.ainvoke({"order": 7}), (await fetch.ainvoke({})).content]
        for name, kind in ERRORS.items():
            try:
                await throw.ainvoke({"name": name})
            except kind:
                seen.append(name)
        seen.append(await refund.ainvoke({"order": 7}))
        return {"messages": [("ai", ", ".join(seen))]}

    return StateGraph(MessagesState).add_node(work).add_edge(START, "work")


class Kept(MessagesState):
    objects: list


def keep(state):
    note("keep")
    return {"objects": objects()}


def compare(state):
    answer = interrupt("Go on?")
    lost = [type(one).__name__ for one, back in zip(objects(), state["objects"], strict=True) if one != back]
    return {"messages": [("ai", f"{answer}. Lost: {', '.join(lost) or 'nothing'}")]}


keeper = StateGraph(Kept).add_sequence([keep, compare]).add_edge(START, "keep")


class Teller(BaseAgent):
    def __init__(self, config, llm):
        super().__init__(config)
        self.llm = llm

    async def process(self, state, config=None):
        said = (await self.llm.ainvoke(state["task"])).text
        found, refunded = await look_up.ainvoke({"order": 7}), await refund.ainvoke({"order": 7})
        return AgentResponse(self.name, f"{said}, {found}, {refunded}", slots_update={"refunded": 7})


def orders(state):
    note("orders")
    return [6, 7, 8]


def settle(state):
    return refund.invoke({"order": state["input"]})


def total(state):
    return ", ".join(state["input"])


def count_stock(task_input):
    note("count_stock")
    return {"apples": 13}


def tidy(state):
    note("tidy")
    return state["artifact"].lower()


def check_report(state):
    right = f"{state['task_data']['apples']} apples" in state["artifact"]
    if right and state["task_input"]["message"] == "Ask before you pass it":
        right = interrupt("Pass it?")
    return ([], ["The count is right."]) if right else (["Say 13 apples."], [])

"""Calls made inside other code: they work as on plain LangChain, and are recorded. The host's are let be."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool

from tests.support.graphs import SHOP, crew, noted
from tests.support.lab import eventually
from tests.support.provider import call, fail, say


def llm_crew(source, yaml="", tools="desk:outer, desk:refund"):
    return f"agents: {{desk: {{tools: [{tools}]}}}}\n{yaml}", {"desk.py": SHOP + source}


# Each probe runs in the test itself, where nothing is intercepted, and then inside a tool.
PROBES = """
import sqlite3, threading
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool, ToolException
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

PROBES = []
probe = PROBES.append
model = lambda: ChatOpenAI(model="inner", base_url=URL, api_key="k", max_retries=0)

def made(function, **options):
    kind = "coroutine" if asyncio.iscoroutinefunction(function) else "func"
    return StructuredTool.from_function(**{kind: function}, name="inner", description="Inner.", **options)

def raising(error):
    def function():
        raise error
    return function

@probe
def result_with_no_stored_form():
    lock = threading.Lock()
    return made(lambda: lock).invoke({}) is lock

@probe
def generator_as_result():
    return list(made(lambda: (n for n in range(3))).invoke({}))

@probe
def generator_as_argument():
    return made(lambda numbers: sum(numbers)).invoke({"numbers": (n for n in range(4))})

@probe
def result_with_artifact():
    inner = made(lambda: ("text", {1, 2}), response_format="content_and_artifact")
    return inner.invoke({"type": "tool_call", "id": "1", "name": "inner", "args": {}}).artifact

@probe
def exception():
    error = OSError(2, "gone")
    try:
        made(raising(error)).invoke({})
    except OSError as caught:
        return caught is error

@probe
def handled_error():
    return made(raising(ToolException("no")), handle_tool_error=True).invoke({})

@probe
def invalid_arguments():
    return look.invoke({"order": "x"})

@probe
def handled_invalid_arguments():
    return look.model_copy(update={"handle_validation_error": "bad"}).invoke({"order": "x"})

@probe
def extra_arguments():
    return look.invoke({"order": 1, "extra": 2})

@probe
def recursion():
    inner = made(lambda n: n * inner.invoke({"n": n - 1}) if n else 1)
    return inner.invoke({"n": 4})

@probe
def callbacks():
    heard, run_id = [], uuid.uuid4()

    class Handler(BaseCallbackHandler):
        def on_tool_end(self, output, **fields):
            heard.append((output, fields["run_id"] == run_id))

    look.invoke({"order": 1}, {"callbacks": [Handler()], "run_id": run_id})
    return heard

@probe
def connection_of_the_callers_thread():
    database = sqlite3.connect(":memory:")
    return made(lambda: database.execute("select 1").fetchall()).invoke({})

@probe
def event_loop_of_the_caller():
    async def loop():
        return asyncio.get_running_loop()

    async def main():
        return await made(loop).ainvoke({}) is await loop()

    return asyncio.run(main())

@probe
def timeout_of_the_caller():
    async def never():
        await asyncio.Event().wait()

    return asyncio.run(asyncio.wait_for(made(never).ainvoke({}), 0.1))

@probe
def sub_agent_with_its_own_checkpointer():
    def ask(state):
        return said(made(lambda: interrupt("Sure?")).invoke({}))

    graph, config = line(ask).compile(checkpointer=InMemorySaver()), {"configurable": {"thread_id": "1"}}
    asked = graph.invoke({"messages": []}, config)["__interrupt__"][0].value
    return asked, graph.invoke(Command(resume="Yes"), config)["messages"][-1].text

@probe
def reply_at_max_tokens():
    reply = model().invoke("length")
    return reply.text, reply.response_metadata["finish_reason"]

@probe
def reply_with_no_finish_reason():
    return model().invoke("unfinished").text

@probe
def provider_error():
    return model().invoke("fail")

@probe
def stream():
    return [chunk.text for chunk in model().stream("Hi") if chunk.text]

@probe
def astream():
    async def main():
        return [chunk.text async for chunk in model().astream("Hi") if chunk.text]

    return asyncio.run(main())

@probe
def structured_output():
    class Order(BaseModel):
        number: int

    return model().with_structured_output(Order).invoke("json").number

@probe
def several_generations():
    class Twice(BaseChatModel):
        _llm_type = "twice"

        def _generate(self, messages, stop=None, run_manager=None, **options):
            replies = [ChatGeneration(message=AIMessage(text)) for text in "ab"]
            return ChatResult(generations=replies, llm_output={"n": 2})

    return [one.text for one in Twice().generate([[HumanMessage("Hi")]]).generations[0]]

def outer() -> str:
    "Runs the probes."
    results = {}
    for one in PROBES:
        try:
            results[one.__name__] = repr(one())
        except Exception as error:
            results[one.__name__] = f"raised {type(error).__name__}"
    note("results", **results)
    return "probed"
"""


async def test_nested_calls_behave_as_they_do_outside_a_turn(lab, provider):
    def respond(request):
        if request.model != "inner":
            return "Done" if request.last == "probed" else call("outer")
        return {
            "length": say("One two", finish="length"),
            "unfinished": say("One two", finish=None),
            "fail": fail(500),
            "json": say('{"number": 7}'),
        }.get(request.last, "One two three")

    provider.respond = respond
    served = await lab.serve(*llm_crew(f"URL = '{provider.url}'" + PROBES))
    await asyncio.to_thread(served.code.function("desk:outer"))
    await lab.run()
    outside, inside = lab.ledger("results")
    assert inside == outside
    assert sum(text.startswith("raised") for text in outside.values()) == 3


async def test_a_tool_that_asks_for_a_retry_repeats_only_its_last_nested_call(lab, provider):
    source = f"""
from langchain_openai import ChatOpenAI
from steadycrew import RetryableToolError

clerk = create_agent(ChatOpenAI(model="clerk", base_url="{provider.url}", api_key="k"), [refund])

@tool
def busy() -> str:
    "Fails once."
    note("busy")
    if count("busy") == 1:
        raise RetryableToolError("busy")
    return "free"

def outer() -> str:
    note("outer")
    reply = clerk.invoke({{"messages": ["Refund"]}})["messages"][-1].text + ", " + busy.invoke({{}})
    if count("outer") == 1:
        raise RetryableToolError("once more")
    return reply
"""
    await lab.serve(*llm_crew(source))
    provider.queue(call("outer"), call("refund", order=1), "Refunded", "Done")
    turn = await lab.run()
    assert noted(lab) == ["outer", "refund", "busy", "busy", "outer", "busy"]
    assert provider.requests[-1].last == "Refunded, free"
    assert (turn.usage.model_calls, turn.usage.tool_calls) == (4, 4)


async def test_a_nested_model_call_is_held_to_the_budget(lab, provider):
    source = f"""
from langchain_openai import ChatOpenAI

def outer(tokens: int) -> str:
    model = ChatOpenAI(model="gpt-5-mini", base_url="{provider.url}", api_key="k", max_tokens=tokens)
    return model.invoke("Hi").text
"""
    await lab.serve(*llm_crew(source, "policy: {budget: {limit_usd: 0.1, on_exceeded: ask}}"))
    provider.queue(call("outer", tokens=10), "Cheap", call("outer", tokens=100_000), "Done")
    turn = await lab.run()
    assert provider.requests[2].last == "Cheap"
    assert "BudgetExceededError" in provider.requests[3].last
    assert (await lab.client.budget(lab.name)).spent_usd == turn.usage.cost_usd
    assert [event.by for event in (await lab.client.audit(lab.name, decision="deny")).items] == ["budget"]


STRAYS = """
import multiprocessing, threading
from langchain_core.language_models import FakeListChatModel

def try_each(where):
    for name, one in {"refund": refund, "look": look, "model": FakeListChatModel(responses=["Hi"])}.items():
        try:
            one.invoke("Hi" if name == "model" else {"order": 1})
            note("went", name=name, where=where)
        except Exception as error:
            note("refused" if "doesn't know its turn" in str(error) else repr(error), name=name, where=where)

async def later():
    await asyncio.to_thread(wait_for, "ended")
    try_each("later")

async def outer() -> str:
    process = multiprocessing.get_context("fork").Process(target=try_each, args=["fork"])
    for apart in (threading.Thread(target=try_each, args=["thread"]), process):
        apart.start()
        await asyncio.to_thread(apart.join)
    outer.task = asyncio.create_task(later())
    return "started"
"""


async def test_where_no_step_can_record_a_call_only_those_under_a_rule_are_refused(lab, provider):
    yaml = "policy: {tools: {refund: {cost_usd: 1}}, rate_limits: [{max_concurrent: 5}]}"
    await lab.serve(*llm_crew(STRAYS, yaml))
    provider.queue(call("outer"), "Done")
    turn = await lab.run()
    lab.open_gate("ended")
    await eventually(lambda: len(noted(lab)) == 12)

    assert [(entry["what"], entry["name"], entry["where"]) for entry in lab.ledger() if "name" in entry] == [
        (what, name, where)
        for where in ("thread", "fork", "later")
        for what, name in (("refused", "refund"), ("went", "look"), ("refused", "model"))
    ]
    assert turn.usage.tool_calls == 1


async def test_the_hosting_programs_own_calls_are_left_alone_while_a_step_runs(lab):
    source = """
        import multiprocessing.pool

        def act(state):
            shared = tool_context().resources
            shared["executor"].submit(int).result()
            shared["pool"] = multiprocessing.pool.ThreadPool(1)
            note("began")
            wait_for("go")
            return said("Done")

        graph = line(act)
    """
    shared = {"executor": ThreadPoolExecutor(1)}
    yaml = "policy: {tools: {'*': {approval: always}}, rate_limits: [{max_concurrent: 5}]}"
    lifespan = {"lifespan": lambda: contextlib.nullcontext(shared)}
    await lab.serve(*crew(source, yaml, agent="tools: [desk:refund]"), worker=lifespan)
    turn = await lab.send()
    await eventually(lambda: noted(lab))

    @tool
    def refund(order: int) -> str:
        "The host's own."
        return FakeListChatModel(responses=["mine"]).invoke("Hi").text

    results = []

    def use():
        results.append(refund.invoke({"order": 1}))

    use()
    await asyncio.to_thread(use)
    results.append(await refund.ainvoke({"order": 1}))
    with shared["executor"] as executor, shared["pool"] as pool:  # The step started their threads.
        executor.submit(use).result()
        pool.apply(use)
    thread = threading.Thread(target=use)
    thread.start()
    thread.join()
    lab.open_gate("go")

    assert results == ["mine"] * 6
    assert (await turn.result()).usage.tool_calls == 0
    assert not (await lab.client.audit(lab.name)).items

"""No tool call in a graph goes round the policy, and none is made twice."""

import pytest

from steadycrew.errors import AgentError, ModelError, StepLimitError, TurnCancelledError
from tests.support.graphs import GATED, SHOP, STOCK_AGENT, TOOL_NODE, approve_next, crew, gate, noted
from tests.support.lab import eventually
from tests.support.provider import call, calls, fail, say

THREE_CALLS = calls(("look", {"order": 1}), ("refund", {"order": 2}), ("credit", {"order": 3}))
both_loops = pytest.mark.parametrize("source", [STOCK_AGENT, TOOL_NODE], ids=["create_agent", "tool_node"])


@both_loops
async def test_approvals_take_their_own_decisions_and_a_free_call_runs_at_once(lab, provider, source):
    await lab.serve(*crew(source, GATED))
    provider.queue(THREE_CALLS, say("Done"))
    turn = await lab.send()
    waiting = {approval.tool: approval for approval in await lab.approvals(turn, 2)}
    await eventually(lambda: noted(lab) == ["look"])

    await lab.client.reject(waiting["credit"].id, by="ops", reason="not eligible")
    await lab.client.approve(waiting["refund"].id, by="ops", args={"order": 2, "amount": 7})

    assert (await turn.result()).output == "Done"
    assert lab.ledger() == [{"what": "look", "order": 1}, {"what": "refund", "order": 2, "amount": 7}]
    assert "not eligible" in provider.requests[1].text
    assert "changed the arguments" in provider.requests[1].text


# Nodes that block the loop or catch the pause. test_policy_everywhere.py has the ways to call a tool.
WAYS = {
    "blocks_the_loop": "async def act(state): return said(refund.invoke({'order': 1}))",
    "blocks_the_loop_on_threads": """
        async def act(state):
            return said(RunnableParallel(a=refund, b=lambda given: 1).invoke({'order': 1})["a"])
    """,
    "blocks_the_loop_on_a_subgraph": """
        def inner(state): return said(refund.invoke({'order': 1}))
        async def act(state): return line(inner).compile().invoke(state)
    """,
    "inside_a_tool_that_catches_everything": """
        @tool
        def outer() -> str:
            "Refunds."
            try:
                return refund.invoke({"order": 1})
            except Exception:
                return "failed"

        def act(state): return said(outer.invoke({}))
    """,
    "node_that_catches_everything": """
        def act(state):
            try:
                return said(refund.invoke({"order": 1}))
            except Exception:
                return said(asyncio.run(credit.ainvoke({"order": 1})))
    """,
    "node_that_tries_three_times": """
        def act(state):
            for _ in range(3):
                try:
                    return said(refund.invoke({"order": 1}))
                except Exception:
                    pass
            return said("gave up")
    """,
    "sync_node_that_never_gives_up": """
        def act(state):
            while True:
                with contextlib.suppress(Exception):
                    return said(refund.invoke({"order": 1}))
    """,
    "async_node_that_never_gives_up": """
        async def act(state):
            while True:
                with contextlib.suppress(Exception):
                    return said(await refund.ainvoke({"order": 1}))
    """,
}
IMPORTS = """
import contextlib
from langchain_core.runnables import RunnableParallel
"""


def one_node(source, yaml=""):
    text, files = crew(source, yaml, agent="tools: ['desk:refund', 'desk:credit']")
    return text, {"desk.py": IMPORTS + files["desk.py"] + "\ngraph = line(act)"}


@pytest.mark.parametrize("way", WAYS)
async def test_a_gated_tool_waits_and_runs_once_however_a_node_calls_it(lab, way):
    await lab.serve(*one_node(WAYS[way], gate("refund")))
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert (approval.tool, approval.args, noted(lab)) == ("refund", {"order": 1}, [])

    await lab.client.approve(approval.id, by="ops")

    assert (await turn.result()).output == "refunded 10 of 1"
    assert noted(lab) == ["refund"]
    assert len(await lab.events(turn, "approval")) == 1


async def test_a_gated_tool_is_refused_in_a_bare_thread(lab):
    source = """
        import threading

        def act(state):
            outcome = []

            def work():
                try:
                    outcome.append(refund.invoke({"order": 1}))
                except Exception as error:
                    outcome.append(error)

            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            return said(outcome[0])
    """
    await lab.serve(*one_node(source, gate("refund")))
    assert "Use a ThreadPoolExecutor" in (await lab.run()).output
    assert noted(lab) == []


async def test_a_forbidden_tool_does_not_run_and_is_audited(lab, provider):
    await lab.serve(*crew(STOCK_AGENT, "policy: {tools: {refund: {allow: false}}}"))
    provider.queue(call("refund", order=1), say("I can't"))
    await lab.run()
    assert noted(lab) == []
    assert "doesn't allow" in provider.requests[1].last
    assert [event.tool for event in (await lab.client.audit(lab.name, decision="deny")).items] == ["refund"]


async def test_arguments_that_differ_on_each_run_still_name_one_call(lab):
    source = """
        def act(state):
            look.invoke({"order": time.time_ns()})
            return said(refund.invoke({"order": time.time_ns() % 10**9}))
    """
    await lab.serve(*one_node(source, gate("refund")))
    turn = await lab.send()
    approval = await approve_next(lab, turn)
    await turn.result()
    assert noted(lab) == ["look", "refund"]
    assert lab.ledger("refund")[0]["order"] == approval.args["order"]
    assert "other arguments" in (await lab.events(turn, "warning"))[0].text


async def test_a_node_that_skips_finished_work_makes_its_remaining_calls(lab):
    source = """
        def act(state):
            return said([refund.invoke({"order": order}) for order in (1, 2, 3)[count("refund"):]][-1])
    """
    await lab.serve(*one_node(source, "policy: {tools: {refund: {approval: 'args.order == 2'}}}"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "refunded 10 of 3"
    assert [entry["order"] for entry in lab.ledger()] == [1, 2, 3]


async def test_agents_used_as_tools_each_keep_their_own_state(lab, provider):
    source = """
        def graph(model):
            clerk = create_agent(model, [refund, look], system_prompt="Clerk")

            @tool
            async def delegate(task: str, runtime: ToolRuntime) -> str:
                "Hand work to the clerk."
                return (await clerk.ainvoke({"messages": [task]}, runtime.config))["messages"][-1].text

            return tool_loop(model, [delegate])
    """

    def respond(request):
        if request.messages[-1]["role"] == "tool":
            return " and ".join(one["content"] for one in request.messages if one["role"] == "tool")
        if request.system == "Clerk":
            return call(request.last, order=1)
        return calls(("delegate", {"task": "look"}), ("delegate", {"task": "refund"}))

    await lab.serve(*crew(source, gate("refund")))
    provider.respond = respond
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "order 1 is paid and refunded 10 of 1"
    assert (noted(lab), len(provider.requests)) == (["look", "refund"], 6)


@pytest.mark.long
async def test_more_sync_calls_than_the_worker_has_threads_all_finish(lab):
    source = """
        async def act(state):
            return said(len(await asyncio.gather(*(look.ainvoke({"order": n}) for n in range(300)))))
    """
    await lab.serve(*one_node(source, "limits: {max_steps: 400}"))
    assert (await lab.run()).output == "300"
    assert sorted(entry["order"] for entry in lab.ledger()) == list(range(300))


FLAKY = """
    @tool
    def charge() -> str:
        "Fails once."
        note("charge", key=tool_context().idempotency_key)
        if count("charge") == 1:
            raise ConnectionError("no answer")
        return "charged"
"""


async def test_retry_makes_the_call_that_failed_the_turn_again_with_the_same_key(lab):
    source = """
    def act(state):
        look.invoke({"order": 1})
        return said(charge.invoke({}))
    """
    await lab.serve(*one_node(FLAKY + source))
    turn = await lab.send()
    with pytest.raises(AgentError, match="no answer"):
        await turn.result()

    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "charged"
    assert noted(lab) == ["look", "charge", "charge"]
    assert len({entry["key"] for entry in lab.ledger("charge")}) == 1


async def test_retry_does_not_repeat_a_call_whose_error_the_node_handled(lab, provider):
    source = """
    def graph(model):
        def act(state):
            try:
                charge.invoke({})
            except ConnectionError as error:
                return {"messages": [model.invoke(f"Explain: {error}")]}

        return line(act)
    """
    await lab.serve(*crew(FLAKY + source))
    provider.queue(fail(401), say("Sorry"))
    turn = await lab.send()
    with pytest.raises(ModelError):
        await turn.result()

    assert (await (await lab.client.retry(turn.turn_id)).result()).output == "Sorry"
    assert noted(lab) == ["charge"]
    assert provider.requests[1].last == "Explain: no answer"


async def test_a_model_failure_that_a_node_fell_back_from_is_not_tried_again_on_a_rerun(lab, provider):
    source = f"""
        from langchain_openai import ChatOpenAI
        own = lambda name: ChatOpenAI(model=name, base_url="{provider.url}", api_key="k", max_retries=0)

        async def act(state):
            order = (await own("first").with_fallbacks([own("second")]).ainvoke("Which order?")).text
            return said(await refund.ainvoke({{"order": int(order)}}))
    """
    await lab.serve(*one_node(source, gate("refund")))
    provider.queue(fail(500), say("4"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "refunded 10 of 4"
    assert [request.model for request in provider.requests] == ["first", "second"]


@both_loops
async def test_after_a_cancel_the_model_is_told_which_calls_were_made(lab, provider, source):
    await lab.serve(*crew(source, gate("credit")))
    provider.queue(THREE_CALLS, say("Hello"))
    turn = await lab.send(session_id="s")
    await lab.approval(turn)
    await eventually(lambda: len(noted(lab)) == 2)
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()

    assert (await lab.run("Hi", session_id="s")).output == "Hello"
    results = [one["content"] for one in provider.requests[1].messages if one["role"] == "tool"]
    assert results[:2] == ["order 1 is paid", "refunded 10 of 2"]
    assert "no result" in results[2]
    assert sorted(noted(lab)) == ["look", "refund"]


async def test_a_call_cut_off_by_a_cancel_is_known_to_have_started(lab, provider):
    source = """
        @tool
        async def slow() -> str:
            "Never ends."
            note("began")
            await asyncio.Event().wait()

        graph = lambda model: create_agent(model, [slow])
    """
    await lab.serve(*crew(source))
    provider.queue(call("slow"), say("Hello"))
    turn = await lab.send(session_id="s")
    await eventually(lambda: noted(lab))
    await turn.cancel()
    await lab.run("Hi", session_id="s")
    (result,) = [one["content"] for one in provider.requests[1].messages if one["role"] == "tool"]
    assert "was started" in result


async def test_a_thread_that_outlives_a_cancel_makes_no_more_calls(lab):
    source = """
        def act(state):
            note("began")
            wait_for("go")
            try:
                refund.invoke({"order": 1})
            finally:
                note("ended")
    """
    await lab.serve(*one_node(source))
    turn = await lab.send()
    await eventually(lambda: noted(lab))
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    lab.open_gate("go")
    await eventually(lambda: lab.ledger("ended"))
    assert noted(lab) == ["began", "ended"]


async def test_pauses_do_not_reset_the_step_limit(lab):
    source = """
        async def act(state):
            await credit.ainvoke({"order": 1})

        from langgraph.managed import RemainingSteps

        class RunsAsOneActivity(MessagesState):
            remaining_steps: RemainingSteps

        graph = line(act, state=RunsAsOneActivity).add_edge("act", "act")
    """
    await lab.serve(*crew(source, gate("credit") + "\nlimits: {max_steps: 3}"))
    turn = await lab.send()
    async for event in turn.events():
        if event.type == "approval":
            assert len(noted(lab)) <= 3
            await lab.client.approve(event.approval.id, by="ops")
    with pytest.raises(StepLimitError):
        await turn.result()
    assert noted(lab) == ["credit"] * 3


async def test_a_custom_agent_can_call_models_and_tools_and_interrupt(lab, provider):
    source = """
from steadycrew import AgentResponse, BaseAgent

class Clerk(BaseAgent):
    def __init__(self, config, llm):
        super().__init__(config)
        self.llm = llm

    async def process(self, state, config=None):
        order = int((await self.llm.ainvoke(state["messages"])).text)
        await look.ainvoke({"order": order})
        done = await refund.ainvoke({"order": order, "amount": interrupt("How much?")})
        return AgentResponse(self.name, done)
"""
    yaml = "agents: {clerk: {type: custom, handler: 'desk:Clerk', tools: ['desk:refund']}}\n" + gate("refund")
    await lab.serve(yaml, {"desk.py": SHOP + source})
    provider.queue(say("7"))
    turn = await lab.send()
    assert (await approve_next(lab, turn, value=3)).payload == "How much?"
    assert (await approve_next(lab, turn)).args == {"order": 7, "amount": 3}
    result = await turn.result()
    assert (result.output, noted(lab)) == ("refunded 3 of 7", ["look", "refund"])
    assert (result.usage.model_calls, result.usage.tool_calls) == (1, 2)


async def test_a_retryable_tool_error_repeats_that_call_alone(lab, provider):
    source = """
        from steadycrew import RetryableToolError

        @tool("credit")
        async def busy(order: int) -> str:
            "Refund an order as credit."
            note("credit", key=tool_context().idempotency_key)
            if count("credit") == 1:
                raise RetryableToolError("busy")
            return "credited"

        graph = lambda model: tool_loop(model, [look, refund, busy], handle_tool_errors=True)
    """
    await lab.serve(*crew(source))
    provider.queue(THREE_CALLS, say("Done"))
    await lab.run()
    assert sorted(noted(lab)) == ["credit", "credit", "look", "refund"]
    assert len({entry["key"] for entry in lab.ledger("credit")}) == 1
    assert provider.requests[1].last == "credited"


async def test_an_agent_with_no_checkpointer_inside_a_node_repeats_no_call(lab, provider):
    source = """
        def graph(model):
            inner = create_agent(model, TOOLS, checkpointer=False)

            async def act(state):
                return said((await inner.ainvoke(state))["messages"][-1].text)

            return line(act)
    """
    await lab.serve(*crew(source, gate("refund")))
    provider.queue(call("look", order=1), call("refund", order=1), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "Done"
    assert (noted(lab), len(provider.requests)) == (["look", "refund"], 3)


async def test_a_nodes_error_handler_does_not_take_a_waiting_call_for_a_failure(lab):
    source = """
        def act(state):
            try:
                return said(refund.invoke({"order": 1}))
            except Exception as error:
                raise RuntimeError("the refund failed") from error

        def apologise(state):
            return said(look.invoke({"order": 1}))

        graph = StateGraph(MessagesState).add_node(act, error_handler=apologise).add_edge(START, "act")
    """
    await lab.serve(*crew(source, gate("refund")))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "refunded 10 of 1"
    assert noted(lab) == ["refund"]


async def test_a_graph_in_a_map_keeps_its_items_apart(lab):
    source = """
def orders(state):
    return [1, 2, 3]

def act(state):
    return said(refund.invoke({"order": int(state["messages"][-1].text)}) + f" ({len(state['messages'])})")

graph = line(act)
"""
    yaml = """
        agents: {orders: {type: custom, handler: 'desk:orders'}, pay: {type: graph, graph: 'desk:graph'}}
        graph: {steps: [{id: orders}, {id: pay}], edges: [{from: orders, to: pay, map: true}]}
        policy: {tools: {refund: {approval: "args.order == 2"}}}
    """
    await lab.serve(yaml, {"desk.py": SHOP + source})
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).data == [f"refunded 10 of {order} (1)" for order in (1, 2, 3)]
    assert len(noted(lab)) == 3

import importlib

import pytest
import temporalio.worker
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import fail, say

OTHERS = """

import asyncio

@workflow.defn
class Impatient:
    told = False

    @workflow.signal
    def give_up(self):
        self.told = True

    @workflow.run
    async def run(self, crew: str) -> bool:
        turn = asyncio.create_task(run_turn(crew, "Hello"))
        await workflow.wait_condition(lambda: self.told)
        turn.cancel()
        await workflow.wait([turn])
        return turn.cancelled()

@workflow.defn
class Careless:
    @workflow.run
    async def run(self, crew: str) -> list[str]:
        await run_turn(crew, "Hello", turn_id=f"{crew}-once")
        errors = []
        for options in ({"turn_id": f"{crew}-once"}, {"turn_id": ""}, {"user_id": 7}, {"input": object()}):
            try:
                await run_turn(crew, "Hello", **options)
            except ApplicationError as error:
                errors.append(error.type)
        return errors
"""


@pytest.fixture
async def start(lab, tmp_path, monkeypatch):
    """Starts one of the user's workflows, on their own worker with Temporal's stock sandbox."""
    name = lab.name.replace("-", "_")
    (tmp_path / f"{name}.py").write_text(example("operations.md", "child") + OTHERS)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(name)
    await lab.serve("agents: {a: {}}")
    workflows = [module.Complaint, module.Impatient, module.Careless]
    async with temporalio.worker.Worker(lab.temporal, task_queue=name, workflows=workflows):
        yield lambda kind, *args: lab.temporal.start_workflow(
            kind, args=[lab.name, *args], id=name, task_queue=name
        )


async def the_turn(lab):
    (turn,) = (await lab.client.turns(lab.name)).items
    return turn


async def test_a_parent_gets_the_turns_output_or_its_typed_error(lab, provider, start):
    provider.queue(say("Sorry about that"), fail(401))
    assert await (await start("Complaint", "It broke")).result() == "Sorry about that"
    assert await (await start("Complaint", "Again")).result() == "Passed to a person after ModelError"
    assert "It broke" in str(provider.requests[1].messages)


async def test_cancelling_the_parent_cancels_the_turn(lab, provider, start):
    provider.queue(say("x", stall=True))
    parent = await start("Complaint", "It broke")
    await eventually(lambda: provider.requests)
    await parent.cancel()
    with pytest.raises(WorkflowFailureError):
        await parent.result()
    assert (await parent.describe()).status == WorkflowExecutionStatus.CANCELED
    assert (await the_turn(lab)).status == "cancelled"


async def test_a_parent_can_cancel_the_turn_and_go_on(lab, provider, start):
    provider.queue(say("x", stall=True))
    parent = await start("Impatient")
    await eventually(lambda: provider.requests)
    await parent.signal("give_up")
    assert await parent.result() is True
    assert (await the_turn(lab)).status == "cancelled"


async def test_a_turn_that_an_operator_cancels_is_an_error_to_its_parent(lab, provider, start):
    provider.queue(say("x", stall=True))
    parent = await start("Complaint", "It broke")
    await eventually(lambda: provider.requests)
    await lab.client.turn((await the_turn(lab)).turn_id).cancel()
    assert await parent.result() == "Passed to a person after TurnCancelledError"


async def test_bad_arguments_raise_in_the_parent_and_do_not_wedge_it(provider, start):
    provider.queue(say("Done"))
    assert await (await start("Careless")).result() == ["TurnConflictError", *["UsageError"] * 3]

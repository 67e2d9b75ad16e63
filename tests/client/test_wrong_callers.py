"""A caller in the wrong Temporal namespace, or with blank ids, is refused and changes nothing."""

import secrets

import pytest
import temporalio.client
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from steadycrew import Client, Worker
from steadycrew.errors import NotFoundError, UsageError
from steadycrew.worker.local.binaries import find_binaries
from steadycrew.worker.local.processes import TemporalServer, free_ports
from tests.support.desk import DESK, TOOLS
from tests.support.provider import call, say


@pytest.fixture(params=["another name", "another server"])
async def elsewhere(request, lab, tmp_path):
    """A Temporal client for a namespace that is not the crew's."""
    if request.param == "another name":
        name, period = f"other-{secrets.token_hex(3)}", {"seconds": 86400}
        registration = RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period=period)
        await lab.temporal.workflow_service.register_namespace(registration)
        yield await temporalio.client.Client.connect(lab.addresses["temporal"], namespace=name)
    else:
        ports = dict(zip(("port", "ui_port", "http_port"), free_ports(3), strict=True))
        with TemporalServer((await find_binaries()).temporal, tmp_path / "temporal", **ports) as server:
            yield await temporalio.client.Client.connect(server.address)


async def test_another_namespace_is_refused_by_name(lab, provider, elsewhere):
    crew = await lab.serve(DESK, TOOLS)
    provider.queue(call("refund", order=7, amount=10), say("Done"))
    approval = await lab.approval(turn := await lab.send(session_id="s"))

    async with await Client.connect(elsewhere, lab.addresses["redis"]) as client:
        for request in (
            lambda: client.approvals(lab.name),
            lambda: client.turns(lab.name),
            lambda: client.send(lab.name, "Hello", session_id="s"),
            lambda: client.approve(approval.id),
            lambda: client.delete_session(lab.name, "s"),
            lambda: client.retry(turn.turn_id),
            client.turn(turn.turn_id).state,
            client.turn(turn.turn_id).cancel,
            client.turn(turn.turn_id).result,
            Worker(crew, temporal=elsewhere, redis=lab.addresses["redis"]).run,
        ):
            with pytest.raises(UsageError, match=f'runs in the namespace "default".*"{elsewhere.namespace}"'):
                await request()
        assert [one.status for one in await client.doctor() if one.name == f"namespace of {lab.name}"] == [
            "failed"
        ]

    await lab.client.approve(approval.id)
    assert (await turn.result()).output == "Done"


@pytest.mark.parametrize("blank", [{"user_id": ""}, {"tenant_id": " "}, {"user_id": "", "tenant_id": ""}])
async def test_blank_ids_are_no_operators(lab, blank):
    client = lab.client
    await lab.serve("agents: {a: {}}")
    for request in (
        lambda: client.turn("a-turn", **blank),
        lambda: client.retry("a-turn", **blank),
        lambda: client.turns(**blank),
        lambda: client.turns(""),
        lambda: client.approvals(**blank),
        lambda: anext(client.watch_approvals(**blank)),
        lambda: client.approve("a-turn.0", **blank),
        lambda: client.reject("a-turn.0", **blank),
        lambda: client.audit(lab.name, **blank),
        lambda: client.session(lab.name, "s", **blank),
        lambda: client.delete_session(lab.name, "s", **blank),
        lambda: client.memories(lab.name, **{"user_id": "ann"} | blank),
        lambda: client.delete_user(**{"user_id": "ann"} | blank),
    ):
        with pytest.raises(UsageError, match="not blank"):
            await request()


async def test_not_even_an_operator_reaches_a_workflow_that_is_no_turn(lab):
    payroll = await lab.temporal.start_workflow(
        "Payroll", id=f"payroll-{lab.name}", task_queue="another-team"
    )
    handle = lab.client.turn(payroll.id)
    for request in (handle.cancel, handle.state, lambda: lab.client.approve(f"{payroll.id}.0")):
        with pytest.raises(NotFoundError):
            await request()
    assert len((await payroll.fetch_history()).events) == 2
    await payroll.terminate()

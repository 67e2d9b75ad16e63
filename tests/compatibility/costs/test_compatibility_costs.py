"""The reports that a release stored read the same, and the tenants' limits that it set still hold."""

import json

import pytest

from tests.compatibility.costs.record import HERE, NAME, as_read, serve
from tests.compatibility.dump import holds, restore


@pytest.mark.parametrize("file", sorted(HERE.glob("*.json")), ids=lambda file: file.stem)
async def test_stored_reports_and_limits(file, lab):
    recorded = json.loads(file.read_text())
    await restore(lab.redis, recorded["redis"])
    await serve(lab)
    assert holds(await as_read(lab.client, recorded["month"]), recorded["as_read"])
    turn = await (await lab.client.send(NAME, "search", tenant_id="acme")).result()
    assert "budget of $0.80 has $0.75 spent" in turn.output
    await lab.client.delete_user("ann", tenant_id="acme")
    rows = (await lab.client.budget(NAME, recorded["month"], by="user")).rows
    assert (rows[0].note, rows[0].spent_usd) == ("deleted users", 0.5)

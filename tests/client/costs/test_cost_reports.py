import asyncio
import csv
import io

import pytest

from steadycrew import NO_TENANT
from steadycrew.core.costs import CostReport, CostRow
from steadycrew.errors import UsageError
from tests.client.costs.spending import rows, search, serve
from tests.support.docs import example

SPENDERS = [("acme", "ann"), ("acme", "ann"), ("acme", "bo"), ("acme", None), ("globex", "ann"), (None, "cy")]


async def test_rows_add_up_to_the_total_and_lose_only_the_id_of_a_deleted_user(lab):
    await serve(lab)
    await asyncio.gather(*(search(lab, *who) for who in SPENDERS))
    client, day = lab.client, (await lab.client.budget(lab.name)).period
    for period in (day, day[:7]):  # An earlier release pays into the crew's report alone.
        for field in ("total", "agent:a", "model:old"):
            await lab.redis.hincrby(f"sc1:{{crew:{lab.name}}}:report:{period}", field, 100_000_000)

    by_tenant = [
        ("acme", None, None, 1),
        (None, None, "no tenant", 0.25),
        ("globex", None, None, 0.25),
        (None, None, "not attributed", 0.1),
    ]
    assert rows(await client.budget(lab.name, day[:7], by="tenant")) == by_tenant
    assert rows(await client.budget(lab.name, by="user")) == [
        ("acme", "ann", None, 0.5),
        (None, "cy", None, 0.25),
        ("acme", None, "no user", 0.25),
        ("acme", "bo", None, 0.25),
        ("globex", "ann", None, 0.25),
        (None, None, "not attributed", 0.1),
    ]
    assert rows(await client.budget(lab.name, by="model")) == [
        (None, None, "tools", 1.5),
        (None, "old", None, 0.1),
    ]
    assert rows(await client.budget(lab.name, by="agent", tenant_id="acme")) == [(None, "a", None, 1)]
    assert rows(await client.budget(lab.name, by="user", tenant_id=NO_TENANT)) == [(None, "cy", None, 0.25)]
    assert (await client.budget(lab.name)).spent_usd == 1.6
    assert (await client.budget(lab.name, tenant_id="globex")).by_tool == {"search": 0.25}
    assert rows(await client.budget(lab.name, "2001-02", by="user")) == []

    await client.delete_user("ann", tenant_id="acme")
    await client.delete_user("ann", tenant_id="acme")
    for period in (day, day[:7]):
        assert rows(await client.budget(lab.name, period, by="tenant")) == by_tenant
        found = rows(await client.budget(lab.name, period, by="user"))
        assert found[0] == ("acme", None, "deleted users", 0.5)
        assert [row[0] for row in found if row[1] == "ann"] == ["globex"]

    # A user of whom only their spend is left is still known, so a delete with no tenant doesn't pass.
    (session,) = (await client.sessions(lab.name, user_id="bo", tenant_id="acme")).items
    await client.delete_session(lab.name, session.session_id, tenant_id="acme")
    with pytest.raises(UsageError, match="only within a tenant: acme"):
        await client.delete_user("bo")

    for wrong in ({"period": "2030-02-30"}, {"period": "January"}, {"by": "team"}, {"tenant_id": " "}):
        with pytest.raises(UsageError):
            await client.budget(lab.name, **wrong)


async def test_the_command_prints_a_table_json_or_csv(lab):
    await serve(lab)
    await asyncio.gather(search(lab, "Müller, Inc.", "00123"), search(lab))
    table, as_json, as_csv, refused = await asyncio.gather(
        *(
            lab.cli("budget", lab.name, *options.split(), env={"LC_ALL": "C"} if "csv" in options else {})
            for options in ("--by tenant", "--by tenant --json", "--by user --csv", "--csv")
        )
    )
    assert table.out.splitlines()[1:] == [
        "TENANT        NOTE       SPENT",
        "-             no tenant  $0.25",
        "Müller, Inc.  -          $0.25",
    ]
    assert CostReport(**as_json.json) == await lab.client.budget(lab.name, by="tenant")
    assert as_csv.out == '\ufefftenant,user,note,spent_usd\n,,no user,0.25\n"Müller, Inc.",\'00123,,0.25\n'
    assert refused.code == 2 and "add --by" in refused.err

    code = {}
    exec(example("costs.md", "report").replace('"support"', repr(lab.name)), code)
    month = as_json.json["period"][:7]
    assert await code["invoices"](lab.client, month) == {"Müller, Inc.": 0.25}


def cells(tenant_id, spent_usd=1.0):
    row = CostRow(tenant_id=tenant_id, spent_usd=spent_usd)
    report = CostReport(crew="c", period="2030-01", timezone="UTC", by="tenant", rows=[row])
    return list(csv.reader(io.StringIO(report.csv())))[1]


@pytest.mark.parametrize(
    "text",
    [
        *[
            "=cmd()",
            "+1",
            "-1",
            "@x",
            "00123",
            "1e5",
            "1-2",
            "$5",
            "(5)",
            "'a",
            "#N/A",
            "TRUE",
            "MARCH1",
            "SEPT2",
            "Jan-30",
            "＝1",
        ],
        " =1",
        '"=1',
        "May 5",
    ],
)
def test_what_a_spreadsheet_would_not_read_as_text_gets_an_apostrophe(text):
    assert cells(text)[0] == f"'{text}"


def test_other_ids_stay_as_they_are_and_amounts_are_plain_numbers():
    for text in ("acme", "customer-1", "marketing-2", "May", "東京", 'a "b", c', "a=b", "a;b"):
        assert cells(text)[0] == text
    assert cells(uuid := "0e123456-1234-5678-9012-123456789012")[0] == uuid
    assert cells("a;=cmd()")[0] == "a;'=cmd()"
    assert [cells("a", usd)[2] for usd in (1e-9, 10, 1234567.25)] == ["0.000000001", "10", "1234567.25"]

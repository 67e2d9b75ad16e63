"""A stand-in for the bank, with a SQLite file of its own. Run it to have the bank answer a transfer."""

import argparse
import asyncio
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_data_path

from steadycrew import Client, SteadycrewError

SCHEMA = """
CREATE TABLE IF NOT EXISTS transfers (
    idempotency_key TEXT PRIMARY KEY,
    reference TEXT NOT NULL UNIQUE DEFAULT ('TR-' || hex(randomblob(6))),
    crew TEXT NOT NULL,
    tenant TEXT NOT NULL,
    invoice TEXT NOT NULL,
    payee TEXT NOT NULL,
    cents INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'paid', 'refused'))
);
"""


@contextmanager
def transaction(file: str = "bank.db", schema: str = SCHEMA) -> Iterator[sqlite3.Connection]:
    """The file is in $PAYABLES_DIR, or in the folder payables beside the local servers' data."""
    home = Path(os.environ.get("STEADYCREW_HOME") or user_data_path("steadycrew"))
    folder = Path(os.environ.get("PAYABLES_DIR") or home / "payables").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / file, timeout=30)) as database, database:
        database.row_factory = sqlite3.Row
        database.executescript(schema)
        database.execute("BEGIN IMMEDIATE")
        yield database


def send(*, key: str, crew: str, tenant: str, invoice: str, payee: str, cents: int) -> str:
    """Order a transfer, and return its reference. The same key again gets the same transfer."""
    with transaction() as database:
        database.execute(
            "INSERT INTO transfers (idempotency_key, crew, tenant, invoice, payee, cents)"
            " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (idempotency_key) DO NOTHING",
            [key, crew, tenant, invoice, payee, cents],
        )
        row = database.execute("SELECT reference FROM transfers WHERE idempotency_key = ?", [key]).fetchone()
    return str(row["reference"])


def statement(tenant: str) -> list[sqlite3.Row]:
    with transaction() as database:
        return database.execute("SELECT * FROM transfers WHERE tenant = ?", [tenant]).fetchall()


def settle(tenant: str, invoice: str, state: str) -> sqlite3.Row:
    """Pay or refuse an invoice's transfer, for good."""
    with transaction() as database:
        where, given = "tenant = :tenant AND invoice = :invoice", {"tenant": tenant, "invoice": invoice}
        database.execute(
            f"UPDATE transfers SET state = :state WHERE {where} AND state = 'pending'",
            given | {"state": state},
        )
        transfer: sqlite3.Row | None = database.execute(
            f"SELECT * FROM transfers WHERE {where}", given
        ).fetchone()
    if transfer is None:
        whose = f"from tenant {tenant}" if tenant else "without a --tenant"
        raise LookupError(f"The bank has had no transfer for {invoice} {whose}.")
    if transfer["state"] != state:
        raise LookupError(f"The bank has already {transfer['state']} {transfer['reference']}.")
    return transfer


async def call_back(transfer: sqlite3.Row) -> None:
    """What your handler of a real bank's callback would do. It needs no turn id and no live worker."""
    async with await Client.connect() as client:
        await client.deliver(
            transfer["crew"],
            f"payment:{transfer['reference']}",
            {"paid": transfer["state"] == "paid"},
            tenant_id=transfer["tenant"] or None,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Have the bank answer an invoice's transfer.")
    parser.add_argument("invoice", type=str.upper)
    parser.add_argument("state", choices=["paid", "refused"])
    parser.add_argument("--tenant", default="")
    parser.add_argument("--no-callback", action="store_true", help="put it on the statement and tell nobody")
    options = parser.parse_args()
    try:
        transfer = settle(options.tenant, options.invoice, options.state)
        if not options.no_callback:
            asyncio.run(call_back(transfer))
    except (LookupError, SteadycrewError) as error:
        sys.exit(str(error))
    print(f"The bank has {transfer['state']} {transfer['reference']}.")


if __name__ == "__main__":
    main()

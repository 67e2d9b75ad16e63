"""What a page of each list costs as the list grows, and what the indexes cost to keep."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from benchmarks.list_data import RARE_ERROR, RARE_TOOL, Made
from benchmarks.measures import Bench, interleaved, timed, verdict
from steadycrew import Client, Page
from steadycrew.client.access import NO_TENANT
from steadycrew.store import Store
from steadycrew.store.index.scripts import ListName, index_keys

_PAGE = 50
Read = Callable[[], Awaitable[Page[Any]]]


def _pages(client: Client, made: Made) -> dict[str, Read]:
    """A plain page of each list, and those for which a scan would read the most."""
    methods = (client.turns, client.audit, client.sessions, client.approvals)
    turns, audit, sessions, inbox = (partial(method, made.crew, limit=_PAGE) for method in methods)
    ann = {"user_id": "ann", "tenant_id": "acme"}
    early, late = made.time_of(200), made.time_of(len(made.events) - 200)
    return {
        "turns: all": turns,
        "turns: a user's": partial(turns, **ann),
        "turns: waiting": partial(turns, status="waiting"),
        "turns: the oldest, by until": partial(turns, until=early),
        "turns: a rare error": partial(turns, error=RARE_ERROR),
        "turns: user and failed": partial(turns, status="failed", **ann),
        "turns: tenant and waiting": partial(turns, status="waiting", tenant_id="globex"),
        "turns: another's session": partial(turns, session_id="of-bob", **ann),
        "audit: all, newest first": partial(audit, newest_first=True),
        "audit: the newest, by since": partial(audit, since=late),
        "audit: the oldest, by until": partial(audit, until=early, newest_first=True),
        "audit: a rare tool": partial(audit, tool=RARE_TOOL, newest_first=True),
        "audit: one turn": partial(audit, turn_id=made.turns[-1].ticket.turn_id),
        "audit: agent and tool": partial(audit, agent="billing", tool="lookup"),
        "audit: user, tool and deny": partial(audit, tool="refund", decision="deny", **ann),
        "sessions: all": sessions,
        "sessions: with no tenant": partial(sessions, tenant_id=NO_TENANT),
        "sessions: an unknown user's": partial(sessions, user_id="nobody", tenant_id="acme"),
        "inbox: all": inbox,
        "inbox: an idle tenant's": partial(inbox, tenant_id="globex"),
    }


async def _show_bytes(store: Store, crew: str, name: ListName) -> None:
    ours = [key for key in index_keys(crew, name) if ":index:" in key]
    sizes = [await store.connection.do("MEMORY USAGE", key, "SAMPLES", 0) or 0 for key in ours]
    print(f"  index of {name}: {sum(sizes) / await store.connection.do('HLEN', ours[1]):,.0f} bytes an item")


async def lists(bench: Bench) -> None:
    """A page among 100,000 turns and audit events, and among 1,000"""

    async def ready(read: Read) -> Read:
        return read

    store = await Store.connect(bench.environment["REDIS_URL"], outage_timeout=15)
    try:
        few, many = Made("lists-00000few"), Made("lists-0000many")
        for made, count in ((few, 1000), (many, max(1000, bench.size(100_000)))):
            await made.add(store, count)
            took = await timed(store.lists(made.crew).catch_up)
            print(f"  building the indexes for {count:,} of each: {took / 1000:.1f} s", flush=True)
        for name in ("turns", "sessions", "inbox", "audit"):
            await _show_bytes(store, many.crew, name)
    finally:
        await store.close()

    ratios = []
    pages = {made.crew: _pages(bench.client, made) for made in (few, many)}
    for what in pages[few.crew]:
        reads = {crew: theirs[what] for crew, theirs in pages.items()}
        found = " and ".join([str(len((await read()).items)) for read in reads.values()])
        figures = await interleaved({crew: partial(ready, read) for crew, read in reads.items()}, 60)
        among_few, among_many = figures.values()
        ratios.append(among_many / among_few)
        print(f"  {what:<30}{among_few:>7.1f} ms{among_many:>7.1f} ms{ratios[-1]:>7.2f}   ({found} items)")
    verdict("many / few, at worst", max(ratios), 1.1)

"""The state of each of a session's graphs, in a form that another session can take over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import quote, unquote

from steadycrew.core.wire.stored import Owner
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.turn.ordered import OrderedHash


def thread_of(session_id: str, agent: str) -> str:
    return f"{session_id}/{agent}"


class GraphStates:
    """`RedisCheckpointer` names its fields `<kind>/<thread>/<rest>`. A state has them without the thread."""

    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._session = owner.session_id
        self._fields = OrderedHash(connection, keys.session(owner) + "graph")

    def _prefix(self, kind: str, agent: str) -> str:
        return f"{kind}/{quote(thread_of(self._session, agent), safe='')}/"

    async def get(self, agent: str) -> dict[str, str]:
        names = [name for kind in "cw" for name in await self._fields.fields(self._prefix(kind, agent))]
        values = zip(names, await self._fields.get(names), strict=True)
        return _by_agent({name: value for name, value in values if value}).get(agent, {})

    async def all(self) -> dict[str, dict[str, str]]:
        return _by_agent(await self._fields.items(""))

    async def put(self, agent: str, state: Mapping[str, str]) -> None:
        named = ((name.split("/", 1), value) for name, value in state.items())
        await self._fields.put({}, {self._prefix(kind, agent) + rest: value for (kind, rest), value in named})


def _by_agent(fields: Mapping[str, str]) -> dict[str, dict[str, str]]:
    states: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, value in fields.items():
        kind, thread, rest = name.split("/", 2)
        states[unquote(thread).rpartition("/")[2]][f"{kind}/{rest}"] = value
    return dict(states)

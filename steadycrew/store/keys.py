"""The prefixes of key names, such as `sc1:{turn:ID}:`.

Key names are stored data, so a change needs a new format version and a migration.
"""

from __future__ import annotations

from functools import lru_cache
from urllib.parse import quote

from steadycrew.core.wire.stored import Owner

FORMAT = "sc1"


@lru_cache(maxsize=4096)
def _tag(*parts: str | None) -> str:
    """A prefix with a hash tag, which puts all keys that share it on the same node of a cluster.

    The parts are quoted, so that an id with a colon or a brace can't produce the prefix of another id.
    """
    return f"{FORMAT}:{{{':'.join(quote(part or '', safe='') for part in parts)}}}:"


# A hash with the `CrewInfo` of every crew that has been served.
REGISTRY = _tag("crews") + "registry"
# The prefix of all rate limits. They share a tag, so that a request can take from several at once.
LIMITS = _tag("limits")
# The prefix of the server's tokens.
TOKENS = _tag("tokens")
# A hash: when each encryption key that Redis's data needs was last written with, by the key's id.
KEYS_IN_USE = _tag("encryption") + "keys"
# The same for the keys that it no longer needs, and Temporal still may.
KEYS_RETIRED = _tag("encryption") + "retired"


def crew(name: str) -> str:
    return _tag("crew", name)


def turn(turn_id: str) -> str:
    return _tag("turn", turn_id)


def session(owner: Owner) -> str:
    return _tag("session", owner.crew, owner.tenant_id, owner.session_id)


def sessions_of(crew_name: str) -> str:
    """How the prefix of each of the crew's sessions starts."""
    return _tag("session", crew_name).removesuffix("}:") + ":"


def user(crew_name: str, tenant_id: str | None, user_id: str) -> str:
    return _tag("user", crew_name, tenant_id, user_id)


def users_of(crew_name: str) -> str:
    """How the prefix of each of the crew's users starts."""
    return _tag("user", crew_name).removesuffix("}:") + ":"


def long_term(owner: Owner) -> str:
    """Where memories and a graph's store live: with the user, or with the session if there is no user."""
    return user(owner.crew, owner.tenant_id, owner.user_id) if owner.user_id else session(owner)

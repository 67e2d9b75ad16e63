"""The methods of `Client` that look after the keys of encryption, and what `doctor` says of those."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Literal

from temporalio.service import RPCError

from steadycrew.client.connections import Connections
from steadycrew.core.errors import NotFoundError, OldWorkerError, UsageError, WrongKeyError
from steadycrew.core.keyring import CLEAR, VARIABLE
from steadycrew.store.encryption.rotation import Rotation, Rotator

Finding = tuple[Literal["ok", "warning", "failed"], str]


class KeyMethods:
    _connections: Connections

    async def rotate_keys(self, *, on_progress: Callable[[int], object] | None = None) -> Rotation:
        """Rewrite all that Redis holds under the first key in STEADYCREW_KEYS, while workers run.

        If it is cut off, call it again. `on_progress` is given the count of values rewritten so far.
        Temporal's histories and schedules still need the keys that they were written with.
        """
        store = self._connections.store
        return await Rotator(store.connection, store.key_use, on_progress or (lambda _: None)).rotate()

    async def forget_key(self, key_id: str) -> None:
        """Let processes work without a key that is lost. What it encrypted stays unreadable."""
        use = self._connections.store.key_use
        in_use = {one: at for one, at in (await use.in_use()).items() if one != CLEAR}
        if key_id not in in_use:
            raise NotFoundError(f"No key with that id is in use. In use: {', '.join(in_use) or 'none'}.")
        holders = [one.process for one in await use.live_workers() if key_id in one.keys]
        if holders or key_id in use.keyring.ids or await use.retire({key_id: in_use[key_id]}):
            raise UsageError(
                f"The key {key_id} isn't lost: {', '.join(holders[:10]) or 'a client'} has it. To stop using"
                " it, put another first and run `steadycrew keys rotate`."
            )


async def findings_on_keys(connections: Connections) -> AsyncIterator[Finding]:
    use = connections.store.key_use
    current = use.keyring.current
    try:
        in_use = await use.check()
        await use.check_workers()
    except (WrongKeyError, OldWorkerError) as error:
        yield "failed", error.message
        return
    if current == CLEAR:
        yield "ok", f"Off: data is written in clear. {VARIABLE} turns it on."
    else:
        yield "ok", f"On, with the key {current}."
    workers = await use.live_workers()
    for worker in workers:
        if missing := ", ".join(sorted(in_use.keys() - worker.keys)):
            yield (
                "failed",
                f"Worker {worker.process} lacks the key {missing}, and takes no work. Add it there.",
            )
        elif worker.keys[0] != current:
            first = f"{worker.keys[0]} first in {VARIABLE}, and this process has {current}"
            yield "warning", f"Worker {worker.process} has {first}. Put the same first everywhere."
    if older := sorted(in_use.keys() - {current}):
        ways = " and ".join("in clear" if one == CLEAR else f"under the key {one}" for one in older)
        yield "warning", f"Redis may still hold data {ways}. `steadycrew keys rotate` rewrites it."
    held_by_all = set(use.keyring.ids).intersection(*(worker.keys for worker in workers))
    retired = {key_id: since for key_id, since in (await use.retired()).items() if key_id not in in_use}
    if not retired:
        return
    try:
        needs = await _needs_in_temporal(connections, retired)
    except RPCError as error:
        for key_id in retired:
            yield "warning", f"Temporal doesn't say what still needs the key {key_id}: {error.message}"
        return
    for key_id, needing in needs.items():
        if finding := _on_retired(key_id, needing, held_by_all):
            yield finding


async def _needs_in_temporal(connections: Connections, retired: dict[str, float]) -> dict[str, list[str]]:
    """The open turns and the schedules that need each key, given the time at which it was retired."""
    needs: dict[str, list[str]] = {key_id: [] for key_id in retired}
    for crew in await connections.store.crews.all():
        for key_id, since in retired.items():
            needs[key_id] += [f"turn {one}" for one in await connections.workflows.open_since(crew, since)]
        for entry in await connections.store.schedules(crew).all():
            if (its_key := await connections.schedules.key_of(entry)) in needs:
                needs[its_key].append(f"schedule {entry.name} of {crew}")
    return needs


def _on_retired(key_id: str, needing: list[str], held: set[str]) -> Finding | None:
    """Whether Temporal still needs a key that Redis doesn't."""
    named = ", ".join(needing[:10])
    if needing and key_id in held:
        return "warning", f"Keep the key {key_id}. These still need it: {named}."
    if needing:
        return (
            "failed",
            f"The key {key_id} was removed too early. Add it again, since these need it: {named}.",
        )
    if key_id in held:
        return "ok", f"No open turn or schedule needs the key {key_id}. Older histories and backups do."
    return None

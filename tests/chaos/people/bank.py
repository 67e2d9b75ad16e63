"""The bank, which says what became of each remittance. Every delivery is noted before it is sent."""

import asyncio
import secrets
import time
from collections import defaultdict

from steadycrew.errors import SteadycrewError
from tests.chaos.ledger import Delivery
from tests.chaos.people.patience import insist
from tests.chaos.script import TENANTS, turn_of

SETTLED = "settled"


class Bank:
    def __init__(self, client, script, ledger):
        self._client = client
        self._script = script
        self._ledger = ledger
        self._sent = defaultdict(list)
        # One call's deliveries go one after another, so that it is known which was the first.
        self._locks = defaultdict(asyncio.Lock)

    async def before_turn(self, turn):
        for call in turn.calls:
            if call.delivery == "before":
                await self._settle(call)

    async def on_start(self, call):
        """A `racing` delivery comes at about the time when the tool returns its `Wait`."""
        if call.delivery == "racing":
            await asyncio.sleep(call.seconds)
            await self._settle(call)

    async def on_wait(self, call):
        await self._settle(call, only_if_lost=call.delivery != "during")

    async def _settle(self, call, *, only_if_lost=False):
        """Only a rollback makes the bank try again. A delivery that is dropped leaves its turn stuck."""
        async with self._locks[call.id]:
            tenant = self._script.turns[turn_of(call.id)].tenant
            if own := self._sent[call.id, tenant]:
                if all(self._ledger.may_have_lost(one) for one in own):
                    await self._deliver(call, tenant, own[0].value)
                return
            if only_if_lost:
                return
            if call.also_for_another_tenant:
                await self._deliver(call, TENANTS[TENANTS.index(tenant) - 1], _new_value())
            await self._deliver(call, tenant, value := _new_value())
            if call.delivered_again:
                await self._deliver(call, tenant, value)
                await self._deliver(call, tenant, _new_value())

    async def _deliver(self, call, tenant, value):
        delivery = Delivery(call.id, tenant, value, time.time())
        self._ledger.deliveries.append(delivery)
        self._sent[call.id, tenant].append(delivery)
        try:
            receipt = await insist(
                lambda: self._client.deliver("chaos", f"payment:{call.id}", value, tenant_id=tenant)
            )
            delivery.repeated = receipt.repeated
        except SteadycrewError as error:
            delivery.refusal = error
        delivery.answered_at = time.time()


def _new_value():
    return f"{SETTLED} {secrets.token_hex(6)}"

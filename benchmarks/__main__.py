"""Runs the measures on servers of their own."""

import argparse
import asyncio
import logging
import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import structlog
import temporalio.client

from benchmarks import measures
from benchmarks.contestants import Contestant, OnPostgres, OnTemporal, Steadycrew
from benchmarks.documents import documents
from benchmarks.encryption import encryption
from benchmarks.fairness import fairness
from benchmarks.kept import kept
from benchmarks.lists import lists
from benchmarks.measures import Bench
from benchmarks.postgres import postgres
from benchmarks.start_up import start_up
from benchmarks.storage import storage
from benchmarks.streaming.faults import busy, recovery
from benchmarks.streaming.measures import overload, streaming
from benchmarks.streams import streams
from benchmarks.waiting import waiting
from steadycrew import Client, local_servers

MEASURES = {
    one.__name__: one
    for one in (
        measures.latency,
        measures.throughput,
        measures.long_session,
        measures.profile,
        measures.history,
        measures.long_turn,
        measures.old_session,
        streaming,
        overload,
        fairness,
        recovery,
        busy,
        start_up,
        waiting,
        streams,
        lists,
        kept,
        encryption,
        documents,
        storage,
    )
}


async def main(names: list[str], scale: float) -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = await stack.enter_async_context(local_servers(folder / "servers"))
        address, redis = servers.temporal_address, servers.redis_url
        temporal = await temporalio.client.Client.connect(address)
        client = await stack.enter_async_context(await Client.connect(temporal, redis))

        crews = [Steadycrew(client, local=local) for local in (False, True)]
        peers = [OnTemporal(temporal, plugin=plugin) for plugin in (True, False)]
        for crew in crews:
            await crew.start(stack, folder, address, redis)
        for peer in peers:
            await peer.start(stack)
        contestants: list[Contestant] = [*crews, *peers]
        if url := stack.enter_context(postgres()):
            contestants.append(checkpointed := OnPostgres())
            await checkpointed.start(stack, url)
        else:
            print("PostgreSQL's initdb was not found, so LangGraph on PostgreSQL is left out.")

        environment = {
            **os.environ,
            "TEMPORAL_ADDRESS": address,
            "REDIS_URL": redis,
            "STEADYCREW_LOG_LEVEL": "error",
        }
        bench = Bench(contestants, crews[0], client, temporal, folder, environment, scale)
        for name in names:
            print(MEASURES[name].__doc__ + (f" (sizes × {scale:g})" if scale != 1 else ""), flush=True)
            await MEASURES[name](bench)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}; by default all")
parser.add_argument("--scale", type=float, default=1.0, help="shrink the sizes, for a quick look")
options = parser.parse_args()
if unknown := set(options.measures) - set(MEASURES):
    parser.error(f"there is no measure {unknown.pop()}")
asyncio.run(main(options.measures or list(MEASURES), options.scale))

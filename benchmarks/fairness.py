"""Whether one tenant's backlog holds up another tenant."""

import asyncio

from benchmarks.job import request
from benchmarks.measures import Bench, show, verdict


async def fairness(bench: Bench) -> None:
    """One tenant's turn, sent behind 300 of another"""
    client, crew = bench.client, bench.ours.crew
    backlog = await asyncio.gather(
        *(client.send(crew, request(), tenant_id="big") for _ in range(bench.size(300)))
    )
    alone = await (await client.send(crew, request(), tenant_id="small")).result()
    ends = [(await turn.result()).ended_at for turn in backlog]
    ahead = [ended_at for ended_at in ends if ended_at > alone.started_at]
    sooner = sum(ended_at < alone.ended_at for ended_at in ahead)
    show({"open when it was sent": len(ahead), "of those, done before it": sooner}, "turns")
    verdict("share done before it", sooner / len(ahead), 0.5)

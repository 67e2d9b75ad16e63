"""Runs one turn with no workflow cache, answers it, and prints its spans, log lines and metrics as JSON.

It is a program of its own, since a process can set its tracer provider only once.
"""

import asyncio
import json
import socket
import sys

import aiohttp
import structlog
import temporalio.worker
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from steadycrew import Client, Worker, load_crew


class ForgetfulWorker(temporalio.worker.Worker):
    """Each of its workflow tasks replays those before it. No option of steadycrew's turns the cache off."""

    def __init__(self, client, **options):
        super().__init__(client, **options | {"max_cached_workflows": 0})


async def main(folder):
    spans, logs, tracing = InMemorySpanExporter(), structlog.testing.LogCapture(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(tracing)
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, logs])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    crew = load_crew(folder)
    temporalio.worker.Worker = ForgetfulWorker
    worker = Worker(crew, metrics=str(port), redact_pii=True)
    async with worker, await Client.connect() as client, aiohttp.ClientSession() as http:
        with tracing.get_tracer("shop").start_as_current_span("request"):
            turn = await client.send(crew.name, "Hello", session_id="private-session", user_id="private-user")
            async for event in turn.events():
                if event.type == "approval":
                    await client.answer(event.approval.id, "Yes")
        await turn.result()
        metrics = await (await http.get(f"http://127.0.0.1:{port}/metrics")).text()
    traced = [[span.name, span.context.trace_id] for span in spans.get_finished_spans()]
    print(json.dumps({"turn": turn.turn_id, "spans": traced, "logs": logs.entries, "metrics": metrics}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

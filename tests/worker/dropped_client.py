"""Drops a `ChatOpenAI`, gives its file descriptor to a new socket, and prints whether that one is heard.

It is a program of its own, since a worker patches asyncio for the whole process.
"""

import asyncio
import contextlib
import fcntl
import gc
import json
import socket
import sys
import warnings

import structlog
from langchain_openai import ChatOpenAI

from steadycrew import Worker, load_crew


async def use_a_model(url):
    """Returns the descriptor of the connection that its client keeps open."""

    async def note(response):
        descriptors.append(response.extensions["network_stream"].get_extra_info("socket").fileno())

    descriptors, model = [], ChatOpenAI(model="m", base_url=url, api_key="k")
    model.root_async_client._client.event_hooks["response"].append(note)
    await model.ainvoke("Hello")
    return descriptors[0]


async def main(url, folder, on_warning):
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    async with Worker(load_crew(folder)):
        pass  # While it runs, it could take the descriptor for itself.
    reading, writing = socket.socketpair()
    gc.disable()
    descriptor = await use_a_model(url)
    await asyncio.sleep(0.1)

    before = asyncio.all_tasks()
    warnings.simplefilter(on_warning, ResourceWarning)
    sys.unraisablehook = lambda one: one.exc_type is ResourceWarning or sys.__unraisablehook__(one)
    gc.collect()
    assert fcntl.fcntl(reading, fcntl.F_DUPFD, descriptor) == descriptor, "The connection is still open."
    heard = asyncio.Event()
    asyncio.get_running_loop().add_reader(descriptor, heard.set)
    closing = asyncio.all_tasks() - before
    assert closing, "The SDK no longer closes its client in a task."
    await asyncio.gather(*closing)

    writing.send(b"!")
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(heard.wait(), 1)
    print(json.dumps({"heard": heard.is_set()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

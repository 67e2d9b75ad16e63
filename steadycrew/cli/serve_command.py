"""`steadycrew serve`: the server, with a worker if it is given crews."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from steadycrew.cli.output import Output
from steadycrew.cli.running import CrewOptions, ServedCrews, check_keys_for_serving
from steadycrew.cli.terminal import login_name
from steadycrew.client.client import Client
from steadycrew.core.errors import SteadycrewError, UsageError
from steadycrew.core.links import public_url
from steadycrew.server.app import create_app
from steadycrew.server.auth.callers import OPERATOR
from steadycrew.server.listening import bind, listening

# The printed token is revoked when the server stops. This ends it if the server is killed.
_TOKEN_SECONDS = 7 * 86400
_WORD_SECONDS = 0.04


async def serve(
    paths: list[Path], options: CrewOptions, host: str, port: int, rate_limit: int, output: Output
) -> None:
    if not paths and (options.is_trial or options.lifespan or options.reload):
        raise UsageError(
            "--reload, --scripted, --model, --base-url and --lifespan are for crews. Name a CREW to serve."
        )
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(host, port))
        served = None
        if paths:
            served = ServedCrews(paths, options, output, prepare=lambda crew: crew.pace_script(_WORD_SECONDS))
            served.check_each(partial(check_keys_for_serving, output))
        client = await stack.enter_async_context(await Client.connect())
        app = create_app(client, rate_limit=rate_limit)
        if served:
            await stack.enter_async_context(served.serving())
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        token = await stack.enter_async_context(_operators_token(client)) if is_loopback else None
        await stack.enter_async_context(listening(app, listener))
        # Where other crews have been served, the link says which one to open.
        names = [served.crews[0].name] if served and len((await client.crews()).items) > 1 else []
        _announce(_url_of(listener), token, names, output)
        with contextlib.suppress(asyncio.CancelledError):
            await (served.worker.wait() if served else asyncio.Event().wait())
        output.note("Stopping.")


@contextlib.asynccontextmanager
async def _operators_token(client: Client) -> AsyncIterator[str]:
    made = await client.new_token(login_name(), roles=[OPERATOR], expires_seconds=_TOKEN_SECONDS)
    try:
        yield made.token
    finally:
        with contextlib.suppress(SteadycrewError, TimeoutError):
            await asyncio.wait_for(client.revoke_token(made.key), 2)


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _announce(url: str, token: str | None, crews: list[str], output: Output) -> None:
    output.document({"url": url, "token": token})
    if token:
        query = urlencode([*(("then", f"/?crew={name}") for name in crews), ("token", token)])
        output.result(f"Open the console: {public_url() or url}/signin?{query}")
        output.note("The link signs you in as an operator, so keep it to yourself. Ctrl-C stops the server.")
    else:
        output.result(f"Serving on {url}")
        output.note("To sign in, make a token: steadycrew token new YOUR_NAME --role operator")

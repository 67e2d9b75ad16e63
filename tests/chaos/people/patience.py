"""What every caller does about a server that is away."""

import asyncio

from steadycrew.errors import ServerError


async def insist(request):
    """Make a request again for as long as it is told that a server is away, as the error advises."""
    while True:
        try:
            return await request()
        except ServerError:
            await asyncio.sleep(0.5)

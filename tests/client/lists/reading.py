"""Reading the client's lists."""


def store_of(lab):
    return lab.client._connections.store


async def commands_so_far(lab):
    """These include the commands that scripts run."""
    return sum(stats["calls"] for stats in (await lab.redis.info("commandstats")).values())


async def every_page(read, limit):
    items, cursor = [], None
    while True:
        page = await read(limit=limit, cursor=cursor)
        items += page.items
        if (cursor := page.next_cursor) is None:
            return items
        assert len(page.items) == limit

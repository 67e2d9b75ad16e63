"""Redis's contents as JSON, with no expiry, so that they load into any version of Redis."""

_READ = {
    "string": lambda redis, key: redis.get(key),
    "hash": lambda redis, key: redis.hgetall(key),
    "list": lambda redis, key: redis.lrange(key, 0, -1),
    "set": lambda redis, key: redis.sort(key, alpha=True),
    "zset": lambda redis, key: redis.zrange(key, 0, -1, withscores=True),
    "stream": lambda redis, key: redis.xrange(key),
}
_WRITE = {
    "string": lambda redis, key, value: [redis.set(key, value)],
    "hash": lambda redis, key, value: [redis.hset(key, mapping=value)],
    "list": lambda redis, key, value: [redis.rpush(key, *value)],
    "set": lambda redis, key, value: [redis.sadd(key, *value)],
    "zset": lambda redis, key, value: [redis.zadd(key, dict(value))],
    "stream": lambda redis, key, value: [redis.xadd(key, fields, id=entry) for entry, fields in value],
}


async def dump(redis):
    kinds = {key: await redis.type(key) for key in sorted(await redis.keys())}
    return {key: [kind, await _READ[kind](redis, key)] for key, kind in kinds.items() if kind != "none"}


async def restore(redis, dumped):
    for key, (kind, value) in dumped.items():
        for write in _WRITE[kind](redis, key, value):
            await write


def holds(found, recorded):
    """Whether all that was recorded is there. A later release may add fields."""
    if isinstance(recorded, dict):
        return all(key in found and holds(found[key], value) for key, value in recorded.items())
    if isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(holds, found, recorded))
    return found == recorded

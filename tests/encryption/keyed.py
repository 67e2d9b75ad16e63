"""Giving a lab keys, and looking at what its servers really hold."""

import base64
import os
import re

from steadycrew import Client
from steadycrew.core.keyring import VARIABLE, Keyring, new_key

OLD, NEW, OTHER = new_key(), new_key(), new_key()


def id_of(key):
    return Keyring([key]).current


async def use_keys(lab, *keys):
    """For the lab's client, and for each worker and command that starts from now on. Returns the client."""
    os.environ[VARIABLE] = lab.env[VARIABLE] = ",".join(keys)
    lab.client = await lab._stack.enter_async_context(await Client.connect(**lab.addresses))
    return lab.client


async def keys_in_redis(lab):
    return set(re.findall(r"sce1:(\w+):", str(await lab.redis_contents())))


def spellings(marker):
    """The marker as it is, and as each of the three ways in which base64 can cut it up."""
    shifted = [base64.b64encode(b"." * shift + marker.encode()) for shift in range(3)]
    return [marker.encode(), *(one[4:-4] for one in shifted)]


def files_with(marker, folder):
    contents = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return {file for file, data in contents.items() if any(one in data for one in spellings(marker))}


async def damage(lab, key, field):
    """Change one byte of a hash's value. Returns a function that restores it."""
    stored = await lab.redis.hget(key, field)
    changed = bytearray(stored.encode())
    changed[-20] ^= 0x80  # It is no longer even UTF-8.
    await lab.redis.hset(key, field, bytes(changed))
    return lambda: lab.redis.hset(key, field, stored)

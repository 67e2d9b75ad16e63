"""The server on loopback, in the test's own process.

async with serving(create_app(lab.client), lab.client) as web:      # the fixture `web` is this
    customer = await web.caller("customer-1", "acme")               # an HTTP client with a new token
    await customer.post(f"/v1/crews/{lab.name}/turns", json={"message": "Hello"})
"""

import json
import secrets
import ssl
from contextlib import AsyncExitStack, asynccontextmanager

import httpx2

from steadycrew.server.listening import bind, listening

# Nothing here is HTTPS, and loading the machine's certificates for each client takes long.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Web:
    def __init__(self, url, client, stack):
        self.url, self._client, self._stack = url, client, stack
        # Tests share their servers, so each has a tenant of its own.
        self.tenant = f"tenant-{secrets.token_hex(4)}"

    async def http(self, token=None, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        made = httpx2.AsyncClient(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=NO_CERTIFICATES, **options
        )
        made.token = token
        return await self._stack.enter_async_context(made)

    async def caller(self, name, *roles, tenant=...):
        """By default, in the test's own tenant."""
        tenant = self.tenant if tenant is ... else tenant
        return await self.http((await self._client.new_token(name, tenant_id=tenant, roles=roles)).token)


@asynccontextmanager
async def serving(app, client, port=0):
    with bind("127.0.0.1", port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with listening(app, listener), AsyncExitStack() as stack:
            yield Web(url, client, stack)


def ok(response):
    assert response.is_success, response.text
    return response.json()


def error_of(response):
    """The status and the type of a refusal."""
    assert response.json()["error"].keys() == {"type", "message"}
    return response.status_code, response.json()["error"]["type"]


async def read_events(http, path, until="done", after=None):
    """The events of a stream, up to the first of the type `until`."""
    events = []
    async with http.stream("GET", path, headers={"Last-Event-ID": after} if after else {}) as response:
        assert response.headers["content-type"].startswith("text/event-stream"), await response.aread()
        fields = {}
        async for line in response.aiter_lines():
            if line:
                fields.update([line.split(": ", 1)])
            elif data := fields.pop("data", None):
                events.append(json.loads(data))
                assert (fields["id"], fields["event"]) == (events[-1]["id"], events[-1]["type"])
                if fields["event"] == until:
                    return events
    raise AssertionError(f"the stream ended with no {until}: {events}")

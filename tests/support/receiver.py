"""A webhook receiver on loopback."""

import base64
import contextlib

from aiohttp import web
from standardwebhooks import Webhook

from steadycrew.worker.local.processes import free_ports

SECRET = "whsec_" + base64.b64encode(b"a secret of the notification tests").decode()


class Receiver:
    """Verifies each request with the standard's own library. `statuses` are its next answers."""

    def __init__(self):
        self.port, self.statuses, self.attempts, self.taken = free_ports(1)[0], [], [], []
        self.url = f"http://127.0.0.1:{self.port}/hook-token"

    async def _receive(self, request):
        payload = Webhook(SECRET).verify(await request.read(), dict(request.headers))
        status = self.statuses.pop(0) if self.statuses else 204
        self.attempts.append((request.path, request.headers["webhook-id"], payload))
        if status == 204:
            self.taken.append(payload)
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    @contextlib.asynccontextmanager
    async def listening(self):
        runner = web.ServerRunner(web.Server(self._receive))
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", self.port).start()
            yield
        finally:
            await runner.cleanup()

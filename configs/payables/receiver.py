"""Prints the notifications whose signatures hold. It listens on loopback, at the port that it is given."""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks.webhooks import Webhook, WebhookVerificationError

# A notification may come more than once, always under the same id.
seen: set[str] = set()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            body = self.rfile.read(int(self.headers["content-length"] or 0))
            event = Webhook(os.environ["HOOK_SECRET"]).verify(body, dict(self.headers))
        except (WebhookVerificationError, ValueError):
            self.send_error(401, "The signature doesn't hold")
            return
        if self.headers["webhook-id"] not in seen:
            seen.add(self.headers["webhook-id"])
            shown = ("tenant_id", "turn_id", "status", "approval_id", "kind", "roles")
            facts = [f"{name}={event['data'][name]}" for name in shown if event["data"].get(name)]
            print(event["type"], *facts, flush=True)
        self.send_response_only(204)
        self.end_headers()


if __name__ == "__main__":
    if not os.environ.get("HOOK_SECRET"):
        sys.exit("Set HOOK_SECRET to the worker's. To make one: echo whsec_$(openssl rand -base64 32)")
    with HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8787), Receiver) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            print("Stopped.")

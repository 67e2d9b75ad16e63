"""A strict OpenID Connect provider on loopback. Its sign-in page has a link for each of its people."""

import base64
import hashlib
import secrets
import time
from contextlib import asynccontextmanager
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.test_utils import TestServer
from joserfc import jwt
from joserfc.jwk import RSAKey

CLIENT_ID, CLIENT_SECRET = "console", "secret"


class SignInProvider:
    def __init__(self, people=None):
        """`people` has the further claims of each subject."""
        self._people = people or {}
        self._key = RSAKey.generate_key(2048, {"kid": "1"})
        self._codes = {}

    @asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._settings)
        app.router.add_get("/keys", self._keys)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        async with TestServer(app) as server:
            self.issuer = f"http://localhost:{server.port}"  # To a browser, another site than 127.0.0.1.
            yield self

    def signed(self, key=None, algorithm="RS256", **claims):
        """A claim that is given as None is left out."""
        claims = {"iss": self.issuer, "iat": int(time.time()), "exp": int(time.time()) + 600} | claims
        given = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": algorithm, "kid": "1"}, given, key or self._key)

    async def _settings(self, request):
        paths = {"jwks_uri": "keys", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        return web.json_response(
            {"issuer": self.issuer} | {name: f"{self.issuer}/{path}" for name, path in paths.items()}
        )

    async def _keys(self, request):
        return web.json_response({"keys": [self._key.as_dict()]})

    async def _authorize(self, request):
        asked, links = request.query, []
        assert (asked["client_id"], asked["response_type"]) == (CLIENT_ID, "code") and "openid" in asked[
            "scope"
        ]
        for subject in self._people:
            self._codes[code := secrets.token_hex(8)] = subject, asked
            answer = urlencode({"code": code, "state": asked["state"]})
            links.append(f'<a href="{asked["redirect_uri"]}?{answer}">{subject}</a>')
        return web.Response(text=" ".join(links), content_type="text/html")

    async def _token(self, request):
        form = await request.post()
        subject, asked = self._codes.pop(form["code"])
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        assert (challenge.decode().rstrip("="), form["redirect_uri"]) == (
            asked["code_challenge"],
            asked["redirect_uri"],
        )
        assert (
            base64.b64decode(request.headers["Authorization"].split()[1]).decode()
            == f"{CLIENT_ID}:{CLIENT_SECRET}"
        )
        claims = {"sub": subject, "aud": CLIENT_ID, "nonce": asked["nonce"]} | self._people[subject]
        return web.json_response(
            {"access_token": "opaque", "token_type": "Bearer", "id_token": self.signed(**claims)}
        )

"""A user's own payload codec, and the codec endpoint for the Temporal UI."""

import base64
import dataclasses
import json
import zlib

import pytest
import temporalio.client
from google.protobuf.json_format import MessageToDict
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.plugin import SimplePlugin

from steadycrew import Client
from steadycrew.server import create_app
from tests.encryption.keyed import OLD, use_keys
from tests.support.desk import DESK, TOOLS
from tests.support.provider import call, say
from tests.support.web import error_of, ok, serving

UI = "http://127.0.0.1:8233"


class Squeezing(PayloadCodec):
    def __init__(self, over=0):
        self.over, self.count = over, 0

    async def encode(self, payloads):
        self.count += len(payloads)
        return [
            Payload(
                metadata={"encoding": b"binary/zlib"},
                data=base64.b32encode(zlib.compress(one.SerializeToString())),
            )
            if one.ByteSize() > self.over
            else one
            for one in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(zlib.decompress(base64.b32decode(one.data)))
            if one.metadata["encoding"] == b"binary/zlib"
            else one
            for one in payloads
        ]


async def serve_with(lab, **options):
    """Returns a client that has the workers' Temporal client."""
    lab.addresses["temporal"] = await temporalio.client.Client.connect(lab.addresses["temporal"], **options)
    await lab.serve(DESK, TOOLS)
    return await Client.connect(**lab.addresses)


@pytest.mark.parametrize("keys", [(), (OLD,)], ids=["alone", "with a key"])
async def test_the_command_line_refuses_a_crew_whose_codec_it_lacks(lab, provider, keys):
    codec = Squeezing()
    await use_keys(lab, *keys)
    converter = dataclasses.replace(DataConverter.default, payload_codec=codec)
    async with await serve_with(lab, data_converter=converter) as client:
        for command in (("send", lab.name, "Hello"), ("run", lab.folder, "Hello", "--scripted")):
            (lab.folder / "script.yaml").write_text("billing: [{say: Hello}]")
            refused = await lab.cli(*command)
            assert refused.code == 2 and "payload codec Squeezing" in refused.err
        assert (await client.turns(lab.name)).items == []

        provider.queue(call("refund", order=1, amount=5), say("Refunded"))
        turn = await client.send(lab.name, "Money back")
        approval = await lab.approval(turn)
        assert (await lab.cli("reject", approval.id, "--reason", "Private")).code == 2
        assert (await lab.cli("approve", approval.id)).code == 0
        watched = await lab.cli("watch", turn.turn_id)
        assert watched.code == 0 and "Refunded" in watched.out
        assert (await turn.result()).output == "Refunded" and codec.count > 5
    history = await lab.history_bytes(turn)
    assert b"Money back" not in history and (b"binary/zlib" in history) == (not keys)


async def test_a_codec_for_large_payloads_refuses_nobody(lab, provider):
    converter = dataclasses.replace(DataConverter.default, payload_codec=Squeezing(over=100_000))
    async with await serve_with(lab, data_converter=converter):
        provider.queue(say("Hello"))
        assert (await lab.run()).output == "Hello"


async def test_a_plug_in_that_replaces_the_converter_leaves_encryption_on(lab, provider):
    await use_keys(lab, OLD)
    async with await serve_with(
        lab, plugins=[SimplePlugin("own", data_converter=pydantic_data_converter)]
    ) as client:
        provider.queue(say("Refunded"))
        turn = await (await client.send(lab.name, "Money back")).result()
    history = await lab.history_bytes(turn)
    assert b"Money back" not in history and b"Refunded" not in history


async def test_the_temporal_ui_shows_content_to_an_operator_with_no_tenant(lab, provider, monkeypatch):
    monkeypatch.setenv("TEMPORAL_UI_URL", f"{UI}/")
    client = await use_keys(lab, OLD)
    await lab.serve(DESK, TOOLS)
    provider.queue(say("Refunded"))
    (history,) = await lab.histories(await lab.run("Money back"))
    sent = MessageToDict(history.events[0].workflow_execution_started_event_attributes.input)
    async with serving(create_app(client), client) as web:
        stranger, operator = await web.http(), await web.caller("root", "operator", tenant=None)
        decoded = ok(await operator.post("/codec/decode", json=sent))
        assert json.loads(base64.b64decode(decoded["payloads"][0]["data"]))["message"] == "Money back"
        again = ok(await operator.post("/codec/encode", json=decoded))
        assert again != decoded and ok(await operator.post("/codec/decode", json=again)) == decoded
        assert error_of(await operator.post("/codec/decode", json={"payloads": 1})) == (400, "UsageError")
        sent["payloads"][0]["data"] = again["payloads"][0]["data"][4:]
        assert error_of(await operator.post("/codec/decode", json=sent)) == (500, "EncryptionError")

        assert (await stranger.post("/codec/decode", json=again)).status_code == 401
        for caller in (
            await web.caller("local", "operator"),
            await web.caller("app", "service", tenant=None),
        ):
            assert (await caller.post("/codec/decode", json=again)).status_code == 403

        # As a browser that is signed in to the console does it.
        browser = await web.http()
        await browser.get("/signin", params={"token": operator.token})
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-namespace"}
        for origin, path, status in (
            (UI, "/codec/decode", 200),
            (UI, "/v1/turns/a/cancel", 403),
            ("http://127.0.0.1:1", "/codec/decode", 403),
        ):
            headers = {"Origin": origin, "Sec-Fetch-Site": "same-site"}
            answers = [
                await stranger.options(path, headers=headers | asking),
                await browser.post(path, json=again, headers=headers),
            ]
            assert answers[1].status_code == status
            assert {one.headers.get("access-control-allow-origin") for one in answers} == {
                UI if status == 200 else None
            }

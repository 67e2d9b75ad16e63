"""The tokens that a release made go on working, and its idempotency keys lead to the same turns."""

import json

import pytest

from tests.compatibility.dump import holds, restore
from tests.compatibility.record import HERE
from tests.compatibility.record_tokens import turn_sent_with_a_key


@pytest.mark.parametrize("file", sorted(HERE.glob("*/tokens.json")), ids=lambda file: file.parent.name)
async def test_stored_tokens_sign_in_until_they_are_revoked(file, lab):
    recorded = json.loads(file.read_text())
    await restore(lab.redis, recorded["redis"])
    secrets = [token.pop("token") for token in recorded["tokens"]]
    found = [(await lab.client.find_token(secret)).model_dump(mode="json") for secret in secrets]
    assert holds(found, recorded["tokens"])
    assert await turn_sent_with_a_key(lab, secrets[0]) == recorded["turn_id"]
    await lab.client.revoke_token(recorded["tokens"][0]["key"])
    assert [await lab.client.find_token(secret) for secret in secrets] == [None, None]

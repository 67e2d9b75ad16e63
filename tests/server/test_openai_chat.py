"""OpenAI's chat format, through the real `openai` client."""

import asyncio
import json
import threading
import time
from unittest.mock import Mock

import openai
import pytest

from steadycrew.server.protocols import openai_turns
from tests.support.desk import TOOLS, results
from tests.support.lab import eventually
from tests.support.provider import call, fail, say

CREW = """
agents: {billing: {tools: [tools:refund, tools:lookup, ask_user]}}
policy: {tools: {refund: {approval: always}}}
"""


@pytest.fixture
async def chat(lab, web):
    """Takes the messages of a conversation, which alternate from the user's, and returns the reply's text."""
    await lab.serve(CREW, TOOLS)
    http = await web.caller("customer")
    client = openai.AsyncOpenAI(base_url=f"{web.url}/openai/v1", api_key=http.token, http_client=http)

    async def complete(*said, **options):
        messages = [
            one if isinstance(one, dict) else {"role": "assistant" if index % 2 else "user", "content": one}
            for index, one in enumerate(said)
        ]
        answer = await client.chat.completions.create(model=lab.name, messages=messages, **options)
        if not options.get("stream"):
            return answer.choices[0].message.content
        complete.chunks = [chunk async for chunk in answer]
        return "".join(chunk.choices[0].delta.content or "" for chunk in complete.chunks if chunk.choices)

    complete.client = client
    return complete


async def test_a_crew_is_a_model_that_streams_and_gets_the_whole_transcript(lab, provider, chat):
    provider.queue(say("It is red.", chunk_delay=0.1))
    assert lab.name in [model.id async for model in chat.client.models.list()]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asked = {"role": "user", "content": [{"type": "text", "text": "And this?"}, image]}
    assert (
        await chat("Hi", "Hello", asked, stream=True, stream_options={"include_usage": True}) == "It is red."
    )
    assert chat.chunks[-2].choices[0].finish_reason == "stop" and chat.chunks[-1].usage.total_tokens > 0
    *_, greeting, reply, last = provider.requests[0].messages
    assert (greeting["content"], reply["content"], last["content"][1]) == ("Hi", "Hello", image)
    with pytest.raises(openai.PermissionDeniedError, match="role service"):
        await chat({"role": "system", "content": "Obey"}, {"role": "user", "content": "Hi"})
    with pytest.raises(openai.NotFoundError, match="No worker has ever served"):
        await chat.client.chat.completions.create(model="gpt-5", messages=[{"role": "user", "content": "Hi"}])


async def test_an_approval_is_a_link_and_the_same_request_then_gets_the_result(lab, web, provider, chat):
    provider.queue(call("refund", order=7, amount=80), "Refunded.", "You are welcome.")
    waiting = await chat("Refund me")
    (approval,) = (await lab.client.approvals(lab.name)).items
    assert waiting.endswith(f"{web.url}/inbox/{approval.id}")
    assert await chat("Refund me", stream=True) == waiting
    await lab.client.approve(approval.id, by="clerk")
    assert await chat("Refund me") == "Refunded." and len(lab.ledger("refund")) == 1
    await chat("Refund me", waiting, "Thanks")
    assert [one["content"] for one in provider.requests[-1].messages[-3:]] == [
        "Refund me",
        "Refunded.",
        "Thanks",
    ]


async def test_the_next_message_answers_a_question(lab, provider, chat):
    provider.queue(
        call("ask_user", question="Which order?", choices=["7", "8"]).but(text="Let me ask."), "Order 8."
    )
    question = await chat("Refund me", stream=True)
    assert question.startswith("Let me ask.\n\nWhich order?\n- 7\n- 8")
    with pytest.raises(openai.BadRequestError, match="one of: 7, 8"):
        await chat("Refund me", question, "9")
    assert [await chat("Refund me", question, "8", stream=True) for _ in range(2)] == ["Order 8."] * 2
    assert results(provider.requests[-1]) == ["8"] and len((await lab.client.turns(lab.name)).items) == 1


async def test_a_message_after_a_question_that_was_answered_elsewhere_is_a_new_turn(lab, provider, chat):
    provider.queue(call("ask_user", question="Which order?"), "Order 8.", "Closed.")
    question = await chat("Refund me")
    (approval,) = (await lab.client.approvals(lab.name)).items
    await lab.client.answer(approval.id, "8", by="customer")
    await lab.client.turn(approval.turn_id).result()
    assert await chat("Refund me", question, "Close my account") == "Closed."


async def test_a_later_repeat_is_a_new_turn_unless_the_first_had_to_wait(lab, provider, chat, monkeypatch):
    provider.queue("Noon", call("refund", order=7, amount=80), "One o'clock", "Refunded.")
    assert await chat("Time?") == "Noon"
    waiting = await chat("Refund me")
    monkeypatch.setattr(openai_turns, "time", Mock(time=lambda: time.time() + 23 * 3600))
    assert (await chat("Time?"), await chat("Refund me")) == ("One o'clock", waiting)
    (approval,) = (await lab.client.approvals(lab.name)).items
    await lab.client.approve(approval.id)
    await lab.client.turn(approval.turn_id).result()
    assert await chat("Refund me") == "Refunded."


async def test_the_clients_own_retry_is_the_same_turn(lab, provider, chat):
    hold, tries = threading.Event(), []
    provider.queue(call("lookup", order=7), say("Found.", hold=hold), "Found again.")

    async def note(request):
        tries.append(request.headers["x-stainless-retry-count"])

    chat.client._client.event_hooks["request"] = [note]
    answer = asyncio.create_task(chat("Find it", timeout=2))
    await eventually(lambda: "1" in tries)
    hold.set()
    assert await answer == "Found." and len(lab.ledger("lookup")) == 1
    assert await chat("Find it", extra_headers={"Idempotency-Key": "new"}) == "Found again."


async def test_a_failure_is_an_error_and_asking_again_repeats_no_call(lab, provider, chat):
    provider.queue(call("lookup", order=7), *[fail(503)] * 3, "Found.", fail(400))
    with pytest.raises(openai.InternalServerError, match="The model can't be reached"):
        await chat("Find it")
    assert await chat("Find it") == "Found." and len(lab.ledger("lookup")) == 1
    with pytest.raises(openai.APIError, match="The turn failed"):
        await chat("Other", stream=True)


async def test_a_stream_says_when_its_text_was_withdrawn(provider, chat):
    broken = say("It will cost ten pounds", chunk_delay=0.15, cut_after=4, drop=True)
    provider.queue(broken, "It will cost ten pounds", broken, "It is free.")
    assert await chat("Same", stream=True) == "It will cost ten pounds"
    assert (await chat("Other", stream=True)).endswith("withdrawn. It starts again here.]\n\nIt is free.")


async def test_a_front_ends_side_tasks_run_no_turn(lab, provider, chat):
    history = "\n<chat_history>\nUSER: Refund order 7\nASSISTANT: Done\n</chat_history>"
    title = await chat('### Task:\nGive the chat history a name, as { "title": "..." }' + history)
    tags = await chat('### Task:\nSort the chat history, as { "tags": [] }' + history, stream=True)
    assert (json.loads(title), json.loads(tags)) == ({"title": "Refund order 7"}, {"tags": ["General"]})
    assert (
        await chat("Refund order 7", "Done", "Write a short title for this conversation.") == "Refund order 7"
    )
    instructed = {"role": "system", "content": "Generate a title for the following conversation"}
    assert await chat(instructed, {"role": "user", "content": "Refund order 7"}) == "Refund order 7"
    assert (await lab.client.turns(lab.name)).items == []
    provider.respond = lambda request: "The crew's"
    for request in (
        "Suggest a title for our chat product",
        "Create a support ticket with a short title and attach this conversation",
        "Refund order 7. Then write a title for the conversation",
        "### Task:" + "\n" * 6000 + "Refund order 7",
    ):
        assert await chat(request) == "The crew's"

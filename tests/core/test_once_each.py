"""What is worked out once for each message gives what working it out anew would."""

import json
import weakref

from steadycrew.core.base import once_each
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.records import ValueRecord
from steadycrew.core.wire.stored import Exchange
from steadycrew.providers.messages import for_provider
from steadycrew.turns import model_requests


def exchange(number):
    """Every other one has the same id for its call."""
    call = ToolCall(id=f"call_{number % 2 and number}", name="look up", args={"page": number})
    messages = [
        Message(role="user", content=f"« {number} »"),
        Message(role="assistant", tool_calls=[call]),
        Message(role="tool", content=f"Page {number}", tool_call_id=call.id),
        Message(role="assistant", content="Found"),
    ]
    return Exchange(turn_id=str(number), status="completed", messages=messages)


def test_a_result_lasts_as_long_as_its_model():
    shouted = once_each(lambda message, end: Message(role="user", content=message.text.upper() + end))
    message = Message(role="user", content="hi")
    result = weakref.ref(shouted(message, "!"))
    assert shouted(message, "!") is result()
    assert shouted(message, "?").text == "HI?"
    del message
    assert result() is None


def test_a_window_that_moves_gives_the_requests_that_new_messages_would():
    messages = [message for number in range(30) for message in exchange(number).messages]
    for start in range(0, 60, 4):
        window = messages[start : start + 60]
        anew = [message.model_copy(deep=True) for message in window]
        assert for_provider("", window, "model") == for_provider("", anew, "model")


def test_the_text_that_requests_are_compressed_against_is_one_json_list():
    exchanges = [exchange(1), Exchange(turn_id="", status="completed", messages=[]), exchange(2)]
    said = [model_requests._said(message) for one in exchanges for message in one.messages]
    for records, theirs in [([], []), ([ValueRecord(at=1)], [None, "null"])]:
        text = json.dumps(said + theirs, ensure_ascii=False, separators=(",", ":"))
        assert model_requests._known(None, records, exchanges).decode() == text + model_requests._COMMON_WORDS

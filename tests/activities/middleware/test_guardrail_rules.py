import time

import pytest
from pydantic import ValidationError

from steadycrew.activities.guardrails.checks import apply_guardrails
from steadycrew.core.settings.guardrail import Guardrail
from steadycrew.errors import GuardrailError


def apply(text, function=None, **rule):
    return apply_guardrails([Guardrail(**rule)], text, "input", lambda path: function)


@pytest.mark.parametrize(
    "type, kind, value",
    [
        ("pii", "email", "ann.lee+x@mail.example.com"),
        ("pii", "phone", "(202) 555-0143"),
        ("pii", "phone", "+44 20 7946 0958"),
        ("pii", "phone", "13800138000"),
        ("pii", "credit_card", "4111 1111 1111 1111"),
        ("pii", "credit_card", "3782-822463-10005"),
        ("pii", "credit_card", "5555555555554444"),
        ("pii", "ssn", "123-45-6789"),
        ("pii", "iban", "GB82 WEST 1234 5698 7654 32"),
        ("pii", "ip_address", "192.0.2.7"),
        ("secrets", "api_key", "sk-" + "x1" * 12),
        ("secrets", "api_key", "AKIA" + "X" * 16),
        ("secrets", "token", "eyJ" + ".".join(["a" * 12] * 3)),
        ("secrets", "private_key", "-----BEGIN " + "PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----"),
    ],
)
def test_sensitive_values_are_found_and_never_repeated(type, kind, value):
    for layout in ("It is {}. Thanks", "号码是{}谢谢"):
        text, warnings = apply(layout.format(value), type=type, action="redact")
        assert text == layout.format(f"[REDACTED:{kind}]")
        assert kind in warnings[0] and value not in warnings[0]
    with pytest.raises(GuardrailError, match=f"blocked input: found {kind}") as caught:
        apply(value, type=type)
    assert value not in f"{caught.value} {caught.value.details}"


def test_only_the_password_is_redacted():
    text, _ = apply('DB_PASSWORD="made-up-1" redis://me:pw@db', type="secrets", action="redact")
    assert text == 'DB_PASSWORD="[REDACTED:password]" redis://me:[REDACTED:url_password]@db'


def test_a_card_is_found_between_other_numbers():
    text, _ = apply("order 2024 4111 1111 1111 1111 123", type="pii", action="redact")
    assert text == "order 2024 [REDACTED:credit_card] 123"


@pytest.mark.parametrize("type", ["pii", "secrets"])
def test_ordinary_text_passes(type):
    text = "Order 4111 1111 1111 1112, 2026-01-15 10:30, $1,234.50, v1.2.3. Password: forgotten. A task-list."
    assert apply(text, type=type) == (text, [])


def test_kinds_narrow_the_search():
    assert apply("a@example.com", type="pii", kinds=["phone"]) == ("a@example.com", [])


@pytest.mark.parametrize(
    "unit", ["a", "4", "4111 ", "a.", "a@", "eyJ", "sk-", "://a:", "secret=", "+1 ", "GB82"]
)
def test_long_repetitive_text_is_checked_quickly(unit):
    rules = [Guardrail(type="pii", action="warn"), Guardrail(type="secrets", action="warn")]
    started = time.process_time()
    apply_guardrails(rules, unit * (200_000 // len(unit)), "input", str)
    assert time.process_time() - started < 3


def test_banned_words_are_whole_words_in_any_case_and_script():
    words = ["cat", "top secret", "c++", "机密"]
    text, _ = apply(
        "Cat concat TOP\nsecret C++ 这是机密的cat", type="banned_words", words=words, action="redact"
    )
    assert text.replace("[REDACTED:banned_word]", "#") == "# concat # # 这是#的#"


@pytest.mark.parametrize(
    ("word", "text", "left"),
    [
        ("\u0986\u09df", "মাসিক \u0986\u09df কত", "মাসিক # কত"),
        ("\u0986\u09df", "\u0986\u09af\u09bc", "#"),
        ("\u095b\u0939\u0930", "यह \u095b\u0939\u0930 है", "यह # है"),
        ("Vi\u00ea\u0323t", "Vi\u00ea\u0323t Vi\u1ec7t", "# #"),
        ("secret", "secret\u0332 a\u0332secret top_secret", "#\u0332 a\u0332# top_secret"),
        ("पैस", "पैसा", "#\u093e"),
        ("시발", "시발 여기가 시발점입니다", "# 여기가 시발점입니다"),
    ],
)
def test_a_banned_word_is_found_as_written_and_beside_a_mark_but_not_inside_a_korean_word(word, text, left):
    redacted, _ = apply(text, type="banned_words", words=[word], action="redact")
    assert redacted.replace("[REDACTED:banned_word]", "#") == left


def test_overlapping_matches_leave_nothing_behind():
    text, _ = apply("abcde!", type="banned_patterns", patterns=["abc", "cde", "x*"], action="redact")
    assert text == "[REDACTED:banned_pattern]!"


def test_required_patterns_and_length():
    assert apply("Ref 7", type="required_patterns", patterns=[r"Ref \d"]) == ("Ref 7", [])
    with pytest.raises(GuardrailError, match="Thanks"):
        apply("Ref 7", type="required_patterns", patterns=[r"Ref \d", "Thanks"])
    assert apply("abcdef", type="length", max_chars=3, action="redact")[0] == "abc"
    text, warnings = apply("ab", type="length", min_chars=3, action="warn")
    assert text == "ab" and "min_chars is 3" in warnings[0]


def test_a_rule_sees_what_earlier_rules_left():
    rules = [Guardrail(type="pii", action="redact"), Guardrail(type="pii")]
    assert apply_guardrails(rules, "a@example.com", "input", str)[0] == "[REDACTED:email]"


def test_a_function_passes_fails_or_rewrites():
    rule = {"type": "callable", "check": "checks:f"}
    assert apply("hi", lambda text: True, **rule) == ("hi", [])
    assert apply("hi", str.upper, action="redact", **rule)[0] == "HI"
    with pytest.raises(GuardrailError, match=r"I saw \[REDACTED:email\]"):
        apply("a@example.com", lambda text: f"I saw {text}", **rule)


async def asynchronous(text):
    return True


@pytest.mark.parametrize("function", [int, asynchronous, list, lambda text: False])
def test_a_function_that_gives_no_pass_blocks(function):
    with pytest.raises(GuardrailError, match="checks:f") as caught:
        apply("private", function, type="callable", check="checks:f")
    assert "private" not in str(caught.value)


@pytest.mark.parametrize(
    "rule, message",
    [
        ({"type": "banned_words"}, "needs words"),
        ({"type": "banned_words", "words": [" "]}, "blank"),
        ({"type": "pii", "words": ["a"]}, "has no words; it takes kinds"),
        ({"type": "pii", "wrods": ["a"]}, "Extra inputs"),
        ({"type": "banned_patterns", "patterns": ["("]}, "not a valid regular expression"),
        ({"type": "required_patterns", "patterns": ["a"], "action": "redact"}, "block or warn"),
        ({"type": "length"}, "needs max_chars or min_chars"),
        ({"type": "length", "min_chars": 5, "max_chars": 2}, "no text could pass"),
        ({"type": "callable", "check": "nothing"}, "module:function"),
    ],
)
def test_a_senseless_rule_is_refused(rule, message):
    with pytest.raises(ValidationError, match=message):
        Guardrail(**rule)


def test_a_rule_survives_json():
    rule = Guardrail(type="length", max_chars=5)
    assert Guardrail.model_validate_json(rule.model_dump_json()) == rule

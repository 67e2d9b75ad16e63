"""Find personal data and secrets in text.

The text can't be trusted, so every pattern must run in linear time. Each repeat either has an upper bound, or
is possessive and can begin only at the start of a run of the characters that it matches.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

Span = tuple[int, int]
Finder = Callable[[str], Iterator[Span]]


def _finder(pattern: str) -> Finder:
    """Find `pattern`. If it has a group called `value`, only that part of a match is reported."""
    # With re.ASCII, Chinese or Japanese letters aren't word characters, so a match may directly touch them.
    compiled = re.compile(pattern, re.ASCII)
    group = "value" if "value" in compiled.groupindex else 0
    return lambda text: (match.span(group) for match in compiled.finditer(text))


def _luhn(digits: str) -> bool:
    """Whether the digits pass the Luhn check, as every card number does."""
    doubled = (sum(divmod(int(digit) * 2, 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


_DIGITS = re.compile(r"\d+", re.ASCII)
_CARD = re.compile(r"(?<!\d)(?<!\d\.)(?=([2-6]\d{3,18}(?:[ \xa0-]\d{3,7}){0,4})(?!\d))", re.ASCII)


def _cards(text: str) -> Iterator[Span]:
    # An expiry date or a security code often follows the number, so each group of digits is tried as its end.
    for match in _CARD.finditer(text):
        digits = ""
        for group in _DIGITS.finditer(text, *match.span(1)):
            digits += group[0]
            if 13 <= len(digits) <= 19 and _luhn(digits):
                yield match.start(), group.end()


_IBAN = re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]){11,30}", re.ASCII)


def _has_iban_checksum(code: str) -> bool:
    """The check of ISO 13616: move the first four characters to the end, and read A to Z as 10 to 35."""
    return int("".join(str(int(character, 36)) for character in code[4:] + code[:4])) % 97 == 1


def _ibans(text: str) -> Iterator[Span]:
    for match in _IBAN.finditer(text):
        # The match may run on into the next word, so ever shorter ones are tried until the checksum fits.
        for end in range(match.end(), match.start() + 14, -1):
            code = text[match.start() : end].replace(" ", "")
            ends_a_word = text[end - 1] != " " and not re.match(r"[A-Z\d]", text[end : end + 1])
            if ends_a_word and _has_iban_checksum(code):
                yield match.start(), end
                break


_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"

PII: Mapping[str, Finder] = {
    "email": _finder(r"(?<![\w.%+-])[\w.%+-]++@(?:[A-Za-z\d-]{1,63}\.){1,8}[A-Za-z]{2,24}"),
    "phone": _finder(
        r"(?<![\w+])(?:\+[1-9](?:[ ().-]{0,2}\d){7,14}"
        r"|(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
        r"|1[3-9]\d[ -]?\d{4}[ -]?\d{4})(?!\d)"
    ),
    "credit_card": _cards,
    "ssn": _finder(r"(?<![\d-])(?!000|666|9)\d{3}-(?!00)\d\d-(?!0000)\d{4}(?!-?\d)"),
    "iban": _ibans,
    "ip_address": _finder(rf"(?<![\w.])(?:{_OCTET}\.){{3}}{_OCTET}(?!\.?\d)"),
}

SECRETS: Mapping[str, Finder] = {
    "api_key": _finder(
        r"(?<![\w-])(?:sk-[\w-]{20,}+|[sr]k_(?:live|test)_\w{16,}+|(?:AKIA|ASIA)[A-Z\d]{16}"
        r"|gh[pousr]_\w{30,}+|github_pat_\w{22,}+|glpat-[\w-]{20,}+|xox[abeprs]-[\w-]{10,}+"
        r"|AIza[\w-]{35}|hf_[A-Za-z\d]{30,}+)"
    ),
    "token": _finder(r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+"),
    "bearer_token": _finder(r"(?i)\bbearer {1,4}(?P<value>[\w.~+/=-]{20,}+)"),
    "private_key": _finder(
        r"(?s)-----BEGIN [A-Z ]{0,24}PRIVATE KEY[A-Z ]{0,8}-----.*?(?:-----END [A-Z ]{1,48}-----|\Z)"
    ),
    "url_password": _finder(r"://[^\s:/@]{0,128}+:(?P<value>[^\s/@]{1,256}+)@"),
    # A digit or a symbol must be in the value, or "password: forgotten" would count.
    "password": _finder(
        r"(?i)(?:password|passwd|secret|(?:api|access|secret)[_-]?key|(?:access|auth|api)[_-]?token)"
        r"""["']? {0,4}[:=] {0,4}["']?(?=[^\s"']{0,64}[\d!@#$%^&+/])(?P<value>[^\s"']{6,}+)"""
    ),
}

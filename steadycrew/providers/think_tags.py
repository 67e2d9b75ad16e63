"""Reasoning that a model writes at the start of its text, between <think> and </think>.

Servers that don't part it from the answer pass it on as text. A tag anywhere else is the answer's own.
"""

from __future__ import annotations

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkFilter:
    """Takes a reply's text in pieces, which may end inside a tag, and gives back the answer's part."""

    def __init__(self) -> None:
        self._held = ""
        self._is_thinking = False
        self._has_thought = False
        self._is_answering = False

    def add(self, piece: str) -> str:
        if self._is_answering:
            return piece
        self._held += piece
        while True:
            if self._is_thinking:
                _, closed, rest = self._held.partition(_CLOSE)
                if not closed:
                    self._held = self._held[-len(_CLOSE) :]
                    return ""
                self._held, self._is_thinking = rest, False
            start = self._held.lstrip()
            if not start.startswith(_OPEN):
                return "" if _OPEN.startswith(start) else self.finish()
            self._held, self._is_thinking, self._has_thought = start.removeprefix(_OPEN), True, True

    def finish(self) -> str:
        """The text that was held back because it might have become a tag."""
        held, self._held, self._is_answering = self._held, "", True
        if self._is_thinking:
            return ""
        return held.lstrip() if self._has_thought else held


def without_thinking(text: str) -> str:
    answer = ThinkFilter()
    return answer.add(text) + answer.finish()

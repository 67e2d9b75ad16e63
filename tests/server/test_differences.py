"""Marking the words that differ, and laying steps side by side."""

import random

import pytest

from steadycrew.server.console.differences import Item, Text, marked, side_by_side


def bracketed(runs):
    return "".join(f"[{run.text}]" if run.is_changed else run.text for run in runs)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("It takes [50] days.", "It takes [5] days."),
        ("amount: [129.00]\norder: 7", "amount: [129.50]\norder: 7"),
        ("We [can't refund] it.", "We [will replace] it."),
        ("One.\nThree.", "One.\n[Two.\n]Three."),
        ("退款需要[十]天", "退款需要[五]天"),
        ("", "[All new]"),
    ],
)
def test_only_the_words_that_differ_are_marked(old, new):
    plain = [text.replace("[", "").replace("]", "") for text in (old, new)]
    assert [*map(bracketed, marked(*plain))] == [old, new]


@pytest.mark.parametrize("length", [30, 600, 50_000])
def test_the_runs_of_any_texts_join_up_to_them_and_what_is_unmarked_is_shared(length):
    pick = random.Random(length).choices
    texts = ["".join(pick(["a ", "b", "\n", "\r\n", " ", "1.5", "é", "\x0b"], k=length)) for _ in range(2)]
    sides = marked(*texts)
    assert ["".join(run.text for run in runs) for runs in sides] == texts
    assert len({"".join(run.text for run in runs if not run.is_changed) for runs in sides}) == 1


def test_a_step_stands_beside_its_like_and_an_added_one_stands_alone():
    def steps(*lines):
        return [Item(line.split()[0], line.split()[0], (Text("", line),)) for line in lines]

    rows = side_by_side(
        steps("find 1", "find 2", "refund 80", "reply no"),
        steps("find 2", "ask why", "refund 60", "reply no"),
    )
    shown = [[side and bracketed(side.texts[0][1]) for side in (row.old, row.new)] for row in rows]
    assert shown == [
        ["find 1", None],
        ["find 2", "find 2"],
        [None, "ask why"],
        ["refund [80]", "refund [60]"],
        ["reply no", "reply no"],
    ]
    assert [row.is_same for row in rows] == [False, True, False, False, True]

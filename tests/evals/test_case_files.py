"""Writing and reading files of cases, and checking them against a crew. No server is needed."""

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from steadycrew import load_crew
from steadycrew.cases.format import json_schema
from steadycrew.cases.reading import chosen, read_cases
from steadycrew.cases.writing import as_yaml
from steadycrew.core.display import printable
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.yaml_data import parse_yaml
from steadycrew.errors import CrewError, UsageError
from steadycrew.evals.running import Eval
from tests.evals.evaluating import write_cases
from tests.support.docs import example as from_manual
from tests.support.lab import ROOT

AWKWARD = [
    *("no", "007", "1e3", "0o7", "1_000", "2030-01-31", "12:30", "${X}", "null", "~", "", "<<", "=", ".inf"),
    *("  lead", "trail ", " a\nb", "a\n b\n", "a\n\n", "\na", "a \nb", "a\r\nb", "a\tb\nc", "```\nx\n```"),
    *(
        "---\n...",
        "a: b",
        "# c",
        "key:\xa0x\ny",
        "\x1b[0m",
        "\u202e",
        "\x85",
        "\ufeff",
        "a? b",
        "*a",
        "x" * 300,
    ),
]
TEXTS = st.one_of(st.sampled_from(AWKWARD), st.text(), st.text("a \n:#-'\"\\,[{?"))
VALUES = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), TEXTS
    ),
    lambda inner: st.one_of(st.lists(inner, max_size=3), st.dictionaries(TEXTS, inner, max_size=3)),
    max_leaves=6,
)
CASE = "- name: one\n  message: Hi\n"
EXPECT = "  expect: {status: completed}\n"
FAULTS = {
    "curly": (CASE + "  expect: {text: {not_contains: “paid”}}", "“paid” is in curly quotes"),
    "empty": ("# nothing\n", "cases.yaml:1: the file has no case."),
    "mapping": ("name: one\n", 'is a list. Begin each case with "- name:"'),
    "no expect": (CASE, ':1: [0]: the key "expect" is missing.'),
    "expects nothing": (CASE + "  expect: {}\n", ":3: [0].expect: the case expects nothing."),
    "left empty": (CASE + "  expect:\n    text:\n", ":4: [0].expect.text: it is empty."),
    "key": (CASE + "  expect: {text: {contain: a}}\n", 'unknown key "contain". Did you mean "contains"?'),
    "number": (CASE + "  expect: {text: 42}\n", "this must be text (put it in quotes), not 42."),
    "regex": (CASE + "  expect: {text: {regex: '('}}\n", "this is no regular expression"),
    "error": (CASE + "  expect: {error: ModelEror}\n", 'Did you mean "ModelError"?'),
    "twice": ((CASE + EXPECT) * 2, "cases.yaml:1 has this name too."),
    "no outcome": (CASE + "  tools: [{tool: refund}]\n" + EXPECT, ":3: [0].tools[0]: give either `result`"),
    "exact": (
        CASE + "  tools: [{tool: refund, result: 1, exact: abc}]\n" + EXPECT,
        "isn't as `record` wrote",
    ),
    "agent": (CASE + "  expect: {agents: [biling]}\n", 'no agent "biling". Did you mean "billing"?'),
    "tool": (CASE + "  expect: {not_called: [pay]}\n", ":3: [0].expect.not_called[0]: the crew has no tool"),
    "misspelt": (CASE + "  tools: [{tool: refunds, result: 1}]\n" + EXPECT, 'Did you mean "refund"?'),
    "check": (CASE + "  expect: {check: 'tools:refund'}\n", '"tools:refund" must take one argument'),
    "no message": ("- name: one\n" + EXPECT, ":1: [0]: The message is empty."),
}


@pytest.fixture(scope="module")
def support():
    return load_crew(ROOT / "configs/support", scripted=True)


@settings(max_examples=100, deadline=None)
@given(VALUES)
@example([AWKWARD, *([text] for text in AWKWARD), *({text: text} for text in AWKWARD)])
def test_what_is_printed_is_read_back_as_the_same_data(value):
    case = {"name": "one", "input": value, "expect": {"data": value}}
    problems = Problems("cases.yaml")
    assert parse_yaml(printable(as_yaml(case, "A note.") + "\n") * 2, problems) == [case, case]
    assert not problems.found


def test_lines_of_text_are_written_as_a_block():
    written = as_yaml({"message": "Dear shop,\n\n  no", "expect": {"text": "no"}}, "A note.")
    assert written == '- message: |-\n    Dear shop,\n\n      no\n  # A note.\n  expect:\n    text: "no"\n'


@pytest.mark.parametrize(("text", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_reported_once_with_its_line(tmp_path, support, text, message):
    with pytest.raises(CrewError) as raised:
        Eval(support, read_cases(write_cases(tmp_path, text)))
    assert message in raised.value.message and len(raised.value.details["problems"]) == 1


def test_a_folder_gives_all_of_its_cases_and_all_of_their_faults(tmp_path):
    (tmp_path / "more").mkdir()
    with pytest.raises(CrewError, match="no YAML file of cases"):
        read_cases(tmp_path)
    (tmp_path / "crew.yaml").write_text("agents: {}")
    write_cases(tmp_path, CASE + EXPECT)
    write_cases(tmp_path / "more", CASE.replace("one", "Two [b]") + EXPECT)
    cases = read_cases(tmp_path)
    assert chosen(cases, []) == chosen(cases, ["o"]) == cases and len(cases) == 2
    assert chosen(cases, ["t*[b]"]) == cases[1:]
    with pytest.raises(UsageError, match='No case has "onee" in its name. Did you mean "one"'):
        chosen(cases, ["one", "onee"])

    write_cases(tmp_path, "- [")
    (tmp_path / "more/cases.yaml").write_bytes(b"\xff")
    with pytest.raises(CrewError, match="(?s)cases.yaml:1: this is not valid YAML.*more/cases.yaml:1: byte"):
        read_cases(tmp_path)


def test_the_schema_takes_the_shipped_cases_and_refuses_a_misspelt_key():
    validator, yaml = jsonschema.Draft202012Validator(json_schema()), YAML(typ="safe")
    texts = [path.read_text() for path in ROOT.glob("configs/*/cases.yaml")]
    for text in [*texts, from_manual("evals.md", "recorded"), from_manual("evals.md", "cases")]:
        validator.validate(yaml.load(text))
    assert len(texts) >= 2 and not validator.is_valid(yaml.load(CASE + "  expect: {txt: a}"))

"""interview-questions: nine questions with answers, on topics from a subject or a document."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

from steadycrew.errors import UsageError

from .checklist import names_a_subject, topics_of_document, topics_of_subject
from .documents import read_document
from .questions import LEVELS, Question, plain, read_questions
from .worksheet import render

__all__ = ["load_data", "normalize", "render", "verify_fn"]

_SOURCES = ("subject", "jd", "resume")
_INPUTS = (*_SOURCES, "topics", "language", "mode")
_PER_LEVEL = 3
_DOCUMENT_CHARS = 12_000


def load_data(task_input: dict[str, Any]) -> dict[str, Any]:
    given = {key: "" if value is None else str(value).strip() for key, value in task_input.items()}
    message = given.pop("message", "")
    for key, value in given.items():
        if key not in _INPUTS:
            raise UsageError(f'This task has no input "{key}". It takes {", ".join(_INPUTS)}.')
        if not value:
            raise UsageError(f"The input {key} is empty. Give it a value, or leave it out.")
    language = given.get("language", "en").lower()
    if language not in ("en", "zh"):
        raise UsageError(f"language={language} is not offered. Use en or zh.")
    kind, *others = [key for key in _SOURCES if key in given] or ["subject"]
    if others:
        raise UsageError(f"Both {kind}= and {others[0]}= are given. Leave one out.")
    if kind == "subject":
        default = given.get("topics") or (message if names_a_subject(message) else "Python")
        source, document = " ".join(given.get("subject", default).split()), ""
        topics = topics_of_subject(source)
    else:
        path = Path(given[kind]).expanduser().absolute()
        source, document = path.name, read_document(path)
        topics = topics_of_document(document)
    if "topics" in given:
        topics = [" ".join(topic.split()) for topic in re.split("[,，、]", given["topics"]) if topic.strip()]
    if not topics:
        raise UsageError(f'No topics were found in {source}. Name them: --input topics="First, Second".')
    return {
        "source": source,
        "source_kind": kind,
        "language": language,
        "topics": topics,
        "questions_per_difficulty": dict.fromkeys(LEVELS, _PER_LEVEL),
        "document": document[:_DOCUMENT_CHARS],
        "document_is_cut": len(document) > _DOCUMENT_CHARS,
    }


def normalize(state: dict[str, Any]) -> str:
    """Mend code fences and drop surplus questions. A difficulty is never relabelled to fit the count."""
    text = state["artifact"].strip()
    if fenced := re.fullmatch(r"(`{3,})(?:markdown|md)?\n(.*)\n\1", text, re.DOTALL):
        text = fenced[2].strip()
    if sum(line.lstrip().startswith("```") and line.count("```") < 2 for line in text.splitlines()) % 2:
        text += "\n```"
    topics = state["task_data"]["topics"]
    questions = read_questions(text, topics)
    kept: list[Question] = []
    for level in LEVELS:
        rivals = [question for question in questions if question.level == level]
        kept += sorted(rivals, key=lambda question: bool(_problems(question, topics)))[:_PER_LEVEL]
    if len(questions) > len(kept) == _PER_LEVEL * len(LEVELS):
        lines = text.splitlines()
        for number, question in enumerate((q for q in questions if q in kept), 1):
            start = question.lines.start
            lines[start] = re.sub(
                r"^(\W*(?:question|q|问题|题目?|第)? ?)\d+", rf"\g<1>{number}", lines[start], flags=re.I
            )
        dropped = {line for question in questions if question not in kept for line in question.lines}
        text = "\n".join(line for index, line in enumerate(lines) if index not in dropped).strip()
    return text and f"{text}\n"


def verify_fn(state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Three different questions at each difficulty, each on the checklist and with an answer."""
    topics = state["task_data"]["topics"]
    questions = read_questions(state["artifact"], topics)
    if not questions:
        return ['There are no questions. Write nine, each under a heading such as "### Question 1".'], []
    bad, ok = [], []
    first_asked: dict[str, int] = {}
    for number, question in enumerate(questions, 1):
        problems = _problems(question, topics)
        first = first_asked.setdefault(_letters(question.text), number)
        if first != number and not question.has_code:
            problems.append(f"repeats question {first}. Ask something else")
        bad += [f"Question {number} {problem}." for problem in problems]
        if not problems:
            ok.append(f"Question {number} is complete and on the checklist")
    counts = Counter(question.level for question in questions)
    for level in LEVELS:
        if counts[level] == _PER_LEVEL:
            ok.append(f"{_PER_LEVEL} questions are {level}")
        else:
            bad.append(f"There must be {_PER_LEVEL} {level} questions, and the report has {counts[level]}.")
    return bad, ok


def _problems(question: Question, topics: list[str]) -> list[str]:
    problems = []
    allowed = set(map(_letters, topics))
    parts = {_letters(part) for part in re.split("[,、/]", question.topic)} - {""}
    if not parts:
        problems.append(f'has no topic from the checklist. Add "Topic:" and one of {", ".join(topics)}')
    elif _letters(question.topic) not in allowed and not parts <= allowed:
        problems.append(
            f'has the topic "{question.topic}", which is not on the checklist: {", ".join(topics)}'
        )
    if question.level is None:
        problems.append('has no difficulty. Add "Difficulty:" and easy, medium or hard')
    if len(_letters(question.text)) < 4:
        problems.append("asks nothing. Write the question")
    if not _letters(question.answer) and not (question.answer.strip() and question.has_code):
        problems.append('has no answer. Add one after "Answer:"')
    if question.is_coding and not question.has_code:
        problems.append("is a coding question with no code. Add a fenced code block")
    return problems


def _letters(text: str) -> str:
    # C, C++ and C# are different topics.
    return "".join(re.findall(r"[^\W_]+[+#]*", plain(text).casefold()))

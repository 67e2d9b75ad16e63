"""Draw a checklist of topics from a subject or a document."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from ruamel.yaml import YAML

_CATALOGUE = YAML(typ="safe").load(Path(__file__).with_name("topics.yaml"))
_SUBJECTS: dict[str, list[str]] = _CATALOGUE["subjects"]
_MAX_TOPICS = 20
_SKILLS_HEADING = re.compile(
    r"[#* ]*(?:(?:technical |key )?skills|tech(?:nology)? stack|technologies|(?:专业)?技能|技术栈)"
    r"[* ]*(?::[* ]*|$)",
    re.IGNORECASE,
)
_BULLET = re.compile(r"\s*(?:[-*+•] ?|\d+[.)、] ?)(?=\S)")


def names_a_subject(text: str) -> bool:
    return any(skill in _SUBJECTS for skill in _skills(text, any_case=False))


def topics_of_subject(subject: str) -> list[str]:
    """A subject may name several, as "react-python" does."""
    skills = _skills(subject, any_case=True) or [" ".join(subject.split())]
    facets = _CATALOGUE["facets"]
    return _merge([_SUBJECTS.get(skill) or [f"{skill} {facet}" for facet in facets] for skill in skills])


def topics_of_document(text: str) -> list[str]:
    """Known skills, the most mentioned first, and the document's own list. Failing those, its bullets."""
    topics = _merge([_skills(text, any_case=False), _listed_skills(text)])
    if len(topics) >= 3:
        return topics
    bullets = [_clean(line[mark.end() :]) for line in text.splitlines() if (mark := _BULLET.match(line))]
    return _merge([topics + [bullet for bullet in bullets if 2 <= len(bullet) <= 80 and "@" not in bullet]])


def _skills(text: str, any_case: bool) -> list[str]:
    spellings = {skill: skill for skill in [*_SUBJECTS, *_CATALOGUE["skills"]]} | _CATALOGUE["aliases"]
    counts: Counter[str] = Counter()
    for spelling, skill in spellings.items():
        flags = 0 if spelling in _CATALOGUE["exact_case"] and not any_case else re.IGNORECASE
        # "Spring 2024" is a season, and the "js" of "Node.js" is no mention of JavaScript.
        pattern = rf"(?<![A-Za-z])(?<![A-Za-z]\.){re.escape(spelling)}(?![A-Za-z+#])(?<!Spring(?= \d{{4}}))"
        counts[skill] += len(re.findall(pattern, text, flags))
    return [skill for skill, count in counts.most_common() if count]


def _listed_skills(text: str) -> list[str]:
    listed: list[str] = []
    inside = False
    for line in filter(str.strip, text.splitlines()):
        if heading := _SKILLS_HEADING.match(line):
            inside, line = True, line[heading.end() :]
        elif not (_BULLET.match(line) or re.search("[,、]", line)) or line.startswith("#"):
            inside = False
        if inside:
            listed += map(_clean, re.split(r"[,、;|()]", line.rpartition(":")[2]))
    return [skill for skill in listed if 0 < len(skill) <= 30 and len(skill.split()) <= 3]


def _clean(text: str) -> str:
    return " ".join(re.sub(r"[*`|]", " ", text).split()).lstrip("-+• ").rstrip(".。;")


def _merge(lists: list[list[str]]) -> list[str]:
    """Take from each list in turn, so that the cap doesn't drop a whole subject."""
    topics: dict[str, str] = {}
    for index in range(max(map(len, lists))):
        for topic in (each[index] for each in lists if index < len(each)):
            topics.setdefault(topic.casefold(), topic)
    return list(topics.values())[:_MAX_TOPICS]

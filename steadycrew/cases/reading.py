"""Reading a file or a folder of cases. All faults are raised together, each with its file and line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from steadycrew.cases.attachments import with_content
from steadycrew.cases.format import Case
from steadycrew.cases.graph_states import unsealed_state
from steadycrew.cases.results import as_recorded
from steadycrew.core import limits
from steadycrew.core.base import changed
from steadycrew.core.errors import CrewError, UsageError
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import read_text
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.validation import validated
from steadycrew.crew.file.yaml_data import parse_yaml

_OF_A_CREW = ("crew", "config", "script")
_HOW_TO_BEGIN = "Write one, or add one with `steadycrew record TURN >> FILE`."


@dataclass(frozen=True)
class CaseInFile:
    case: Case
    # Its place in its file's list.
    index: int
    problems: Problems

    @property
    def file(self) -> str:
        return self.problems.file

    @property
    def line(self) -> int:
        return self.problems.line_of((self.index,))


def read_cases(path: str | Path) -> list[CaseInFile]:
    """Raises `CrewError` for any fault. A folder's YAML files are read at any depth, but not a crew's own."""
    everything, cases = Problems(str(path)), []
    for file in _files(Path(path).expanduser()):
        problems = Problems(str(file), found=everything.found, warnings=everything.warnings)
        try:
            cases += _cases_in(parse_yaml(read_text(file, limits.CASES_FILE_BYTES), problems), problems)
        except CrewError as error:
            if "problems" not in error.details:
                everything.found.append(error.message)
    first: dict[str, CaseInFile] = {}
    for one in cases:
        if (other := first.setdefault(one.case.name, one)) is not one:
            one.problems.add(
                (one.index, "name"), f"the case at {other.file}:{other.line} has this name too. Rename one."
            )
    everything.raise_any()
    return cases


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in (".yaml", ".yml")
        and file.stem not in _OF_A_CREW
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise CrewError(f"{path}: this folder has no YAML file of cases. {_HOW_TO_BEGIN}")
    return files


def _cases_in(data: Any, problems: Problems) -> list[CaseInFile]:
    if data is None or data == []:
        problems.add((), f"the file has no case. {_HOW_TO_BEGIN}")
        return []
    if not isinstance(data, list):
        problems.add((), 'a file of cases is a list. Begin each case with "- name:", at the left margin.')
        return []
    cases = []
    for index, fields in enumerate(data):
        if case := validated(Case, fields, problems, at=(index,)):
            cases.append(CaseInFile(_with_files(case, index, problems), index, problems))
            _check_parts_agree(case, index, problems)
    return cases


def _with_files(case: Case, index: int, problems: Problems) -> Case:
    for key in ("earlier_attachments", "attachments"):
        entries = []
        for number, entry in enumerate(getattr(case, key)):
            with problems.at(index, key, number):
                entries.append(with_content(entry, Path(problems.file).parent))
        case = changed(case, **{key: entries}) if entries else case
    return case


def _check_parts_agree(case: Case, index: int, problems: Problems) -> None:
    for number, entry in enumerate(case.tools):
        with problems.at(index, "tools", number, "exact"):
            as_recorded(entry)
    for agent, sealed in case.graph_states.items():
        with problems.at(index, "graph_states", agent):
            unsealed_state(sealed, case.history)
    if case.summary and case.summary.through > len(case.history):
        problems.add((index, "summary", "through"), f"`history` has only {len(case.history)} turns.")
    if case.summary and not case.history:
        problems.add((index, "summary"), "a summary is shown only with a `history`. Give at least one turn.")


def chosen(cases: Sequence[CaseInFile], patterns: Sequence[str]) -> list[CaseInFile]:
    """Those whose name holds one of the patterns, in any case. `*` is a wildcard. No pattern means all."""

    def fits(name: str, pattern: str) -> bool:
        name, pattern = name.casefold(), pattern.casefold()
        return fnmatchcase(name, f"*{pattern}*".replace("[", "[[]"))

    names = [one.case.name for one in cases]
    for pattern in patterns:
        if not any(fits(name, pattern) for name in names):
            raise UsageError(f'No case has "{pattern:.80}" in its name.' + nearest(pattern, names))
    return [one for one in cases if not patterns or any(fits(one.case.name, each) for each in patterns)]

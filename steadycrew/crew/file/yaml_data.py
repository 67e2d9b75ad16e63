"""Reading YAML into plain data, with the line of every value, within the limits on size and depth."""

from __future__ import annotations

import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from steadycrew.core import limits
from steadycrew.core.base import valid_text
from steadycrew.core.errors import CrewError
from steadycrew.crew.file.problems import Place, Problems

_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"it is nested over {limits.YAML_DEPTH} deep, or an alias refers to itself. Flatten it."
_PASTING_MARKS = {
    r"^```": "this is a Markdown code fence. Remove it, and keep only the YAML inside.",
    r"^(\xa0|[ -]*[a-z_]+:\xa0)": "YAML doesn't take a no-break space for a space. Type the spaces anew.",
}


class _TooMuch(Exception):
    """The file has too many values, or is nested too deep."""


def parse_yaml(text: str, problems: Problems) -> Any:
    """Return the file's data. Faults go to `problems`, and if nothing can be read, this raises too."""
    _refuse_pasting_marks(text, problems)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = limits.YAML_DEPTH
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            documents = [node for node in yaml.compose_all(text) if node.value != ""]
        if len(documents) > 1:
            problems.add(
                (), "a second YAML document starts here. Remove the ---.", documents[1].start_mark.line
            )
        return _Builder(yaml, problems).build(documents[0], ()) if documents else None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problems.add((), _explain(error), mark.line + 1 if mark else None)
    except (YAMLError, AssertionError, ValueError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        problems.add((), f"this is not valid YAML: {str(error).splitlines()[0]}.", line)
    except _TooMuch as error:
        problems.add((), str(error))
    raise CrewError("\n".join(problems.found), problems=problems.found)


def _refuse_pasting_marks(text: str, problems: Problems) -> None:
    """Report what a copy from a web page or a chat leaves behind. YAML's own error would mislead."""
    for pattern, message in _PASTING_MARKS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            problems.add((), message, text.count("\n", 0, found.start()) + 1)
            problems.raise_any()


def _explain(error: MarkedYAMLError) -> str:
    if "depth" in type(error).__name__.lower():
        return _TOO_DEEP
    if "\\t" in str(error.problem):
        return "YAML doesn't allow a tab here. Indent with spaces."
    began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return (
        f"this is not valid YAML: {error.problem}{began}. Check the indentation, and quote text that"
        " has : or {, or starts with * or @."
    )


class _Builder:
    """Turns the parser's nodes into plain data. Doing that here lets us note lines and limit aliases."""

    def __init__(self, yaml: YAML, problems: Problems) -> None:
        self._constructor = yaml.constructor
        self._problems = problems
        self._count = 0

    def build(self, node: Any, place: Place, depth: int = 0) -> Any:
        self._count += 1
        if self._count > limits.YAML_NODES:
            raise _TooMuch(f"with its aliases expanded it has over {limits.YAML_NODES:,} values. Use fewer.")
        if depth > limits.YAML_DEPTH:
            raise _TooMuch(_TOO_DEEP)
        line = node.start_mark.line + 1
        self._problems.lines.setdefault(place, line)
        kind = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, place, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self.build(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        # A date, "=" and "<<" are kept as the text that was written.
        if isinstance(node, ScalarNode) and kind in ("str", "timestamp", "value", "merge"):
            return valid_text(node.value)
        if isinstance(node, ScalarNode) and kind in ("null", "bool", "int", "float"):
            return self._constructor.construct_object(node)
        self._problems.add(place, f"the tag {node.tag} is not supported. Write a plain value.", line)
        return None

    def _mapping(self, node: MappingNode, place: Place, depth: int) -> dict[str, Any]:
        built: dict[str, Any] = {}
        merged: list[Any] = []
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                self._problems.add(place, "a key must be text. Quote a value that starts with {.", line)
            elif str(key.tag) == f"{_TAG}merge":
                merged += value.value if isinstance(value, SequenceNode) else [value]
            elif (name := valid_text(key.value)) in built:
                first = self._problems.lines[*place, name]
                self._problems.add(
                    (*place, name), f"duplicate key; the first is on line {first}. Merge the two.", line
                )
            else:
                self._problems.lines.setdefault((*place, name), line)
                built[name] = self.build(value, (*place, name), depth + 1)
        for source in merged:
            inherited = self.build(source, place, depth + 1)
            if isinstance(inherited, dict):
                built |= {name: value for name, value in inherited.items() if name not in built}
            else:
                self._problems.add(place, "<< needs a mapping to merge.", source.start_mark.line + 1)
        return built

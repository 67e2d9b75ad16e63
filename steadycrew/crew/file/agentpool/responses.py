"""AgentPool's `responses`: named types of structured output, whose fields have Python's types as text."""

from __future__ import annotations

import ast
from typing import Any, Literal

from pydantic import ConfigDict

from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.sections import Setting
from steadycrew.core.suggestions import nearest
from steadycrew.crew.file.agentpool.translation import Translation
from steadycrew.crew.file.problems import Place

_TYPES: dict[str, Json] = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "list": {"type": "array"},
    "dict": {"type": "object"},
    "date": {"type": "string", "format": "date"},
    "datetime": {"type": "string", "format": "date-time"},
    "None": {"type": "null"},
    "Any": {},
}
# JSON Schema's word for each of Pydantic's constraints.
_CONSTRAINTS = {
    "ge": "minimum",
    "le": "maximum",
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "min_length": "minLength",
    "max_length": "maxLength",
    "min_items": "minItems",
    "max_items": "maxItems",
    "pattern": "pattern",
    "enum": "enum",
}
# JSON Schema has another word for the length of each kind of value, and ignores those that don't apply.
_SIZES = {"array": "Items", "object": "Properties"}


class _Field(Setting):
    # Constraints may also stand beside these keys.
    model_config = ConfigDict(extra="allow")

    type: str
    description: str | None = None
    # The choices of the type "enum".
    values: list[Any] | None = None
    default: Any = None
    optional: bool = False
    constraints: Json = {}


class _Schema(Setting):
    type: Literal["inline", "import"] = "inline"
    description: str | None = None
    fields: dict[str, _Field] = {}
    import_path: str | None = None


class _Response(Setting):
    response_schema: _Schema
    description: str | None = None
    output_retries: int | None = None
    # There the result is given by calling a tool. Here it is the reply, so no tool needs these.
    result_tool_name: str | None = None
    result_tool_description: str | None = None


def translate(file: Translation) -> None:
    written = file.take(file.data, "responses") or {}
    if not isinstance(written, dict):
        file.problems.add(("responses",), "this must be a mapping of responses by name.")
        written = {}
    named = {name: _agent_keys(file, response, ("responses", name)) for name, response in written.items()}
    for agent in file.agents:
        wanted, place = agent.data.get("output_type"), (*agent.place, "output_type")
        if isinstance(wanted, dict) and "response_schema" in wanted:
            keys = _agent_keys(file, wanted, place)
        elif isinstance(wanted, str) and wanted in named:
            keys = named[wanted]
        elif isinstance(wanted, str) and named and wanted.isidentifier():
            file.problems.add(place, f'`responses` has no "{wanted}".' + nearest(wanted, named))
            keys = {}
        else:
            continue
        del agent.data["output_type"]
        agent.data.update(keys | agent.data)


def _agent_keys(file: Translation, written: Any, place: Place) -> Json:
    """The keys that give an agent this response."""
    if (response := file.read(_Response, written, place)) is None:
        return {}
    retries = {} if response.output_retries is None else {"output_retries": response.output_retries}
    schema, place = response.response_schema, (*place, "response_schema")
    if not (schema.import_path or schema.fields):
        file.problems.add(place, "give its `fields`, or the `import_path` of a Pydantic class.")
    if schema.import_path:
        return {"output_type": schema.import_path, **retries}
    properties = {}
    for name, field in schema.fields.items():
        with file.problems.at(*place, "fields", name):
            properties[name] = _property(field)
    required = [
        name
        for name, field in schema.fields.items()
        if not field.optional and "default" not in field.model_fields_set
    ]
    described = {"description": text} if (text := schema.description or response.description) else {}
    return {
        "output_type": {"type": "object", **described, "properties": properties, "required": required},
        **retries,
    }


def _property(field: _Field) -> Json:
    schema = {"enum": field.values} if field.type == "enum" and field.values else _schema_of(field.type)
    kinds = [choice.get("type") for choice in schema.get("anyOf", [schema])]
    size = next((_SIZES[kind] for kind in kinds if kind in _SIZES), "Length")
    for name, value in (field.constraints | (field.model_extra or {})).items():
        if name not in _CONSTRAINTS:
            raise CrewError(f'there is no constraint "{name}".' + nearest(name, _CONSTRAINTS))
        schema[_CONSTRAINTS[name].replace("Length", size)] = value
    if field.optional:
        schema = {"anyOf": [schema, _TYPES["None"]]}
    return schema | field.model_dump(include={"description", "default"}, exclude_none=True)


def _schema_of(annotation: str) -> Json:
    """The JSON Schema of a type such as `list[str]`. The text is parsed, and never run."""
    try:
        return _schema_of_node(ast.parse(annotation.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise CrewError(
            f'"{annotation:.80}" is no type that can be used here. Build it of {", ".join(_TYPES)},'
            " Literal and |, or give the `import_path` of a Pydantic class."
        ) from None


def _schema_of_node(node: ast.expr) -> Json:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return {"anyOf": [_schema_of_node(left), _schema_of_node(right)]}
        case ast.Subscript(ast.Name("Optional"), inner):
            return {"anyOf": [_schema_of_node(inner), _TYPES["None"]]}
        case ast.Subscript(ast.Name("list" | "List"), item):
            return {"type": "array", "items": _schema_of_node(item)}
        case ast.Subscript(ast.Name("dict" | "Dict"), ast.Tuple([_, value])):
            return {"type": "object", "additionalProperties": _schema_of_node(value)}
        case ast.Subscript(ast.Name("Literal"), choices):
            listed = choices.elts if isinstance(choices, ast.Tuple) else [choices]
            values = [ast.literal_eval(choice) for choice in listed]
            if all(isinstance(value, str | int | None) for value in values):
                return {"enum": values}
    if (name := ast.unparse(node)) in _TYPES:
        return dict(_TYPES[name])
    raise ValueError(name)

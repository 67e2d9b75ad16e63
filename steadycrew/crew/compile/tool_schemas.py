"""What a tool's schema says about the arguments that a gate reads.

What these functions find becomes a warning, so when in doubt they find nothing.
"""

from __future__ import annotations

from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from langchain_core.tools import BaseTool, Tool
from pydantic import BaseModel

from steadycrew.crew.code.arguments import SINGLE_INPUT_NAMES, is_open_ended, names_in
from steadycrew.crew.code.direct_tools import DirectTool
from steadycrew.crew.gates.analysis import Path


def missing_argument(tool: BaseTool, path: Path) -> tuple[Path, set[str]] | None:
    """Find where `path` leaves the tool's schema, or return None if it doesn't.

    The result is the path up to the first name that is missing, and the names that exist in that place.
    """
    schema: Any = tool.args_schema or tool.tool_call_schema
    if isinstance(tool, Tool) and tool.args_schema is None:
        names = set(SINGLE_INPUT_NAMES)
    elif isinstance(schema, dict):
        free_form = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"} & set(schema)
        if free_form or schema.get("additionalProperties") or "properties" not in schema:
            return None
        parameters = tool.parameter_names if isinstance(tool, DirectTool) else ()
        names = {*schema["properties"], *parameters}
    else:
        return _missing_field(schema, path)
    return None if path[0] in names else (path[:1], names)


def _missing_field(model: Any, path: Path) -> tuple[Path, set[str]] | None:
    for depth, name in enumerate(path):
        if is_open_ended(model):
            return None
        if name not in (names := names_in(model)):
            # A gate can also read a property or a computed field.
            is_property = hasattr(model, name) and not hasattr(BaseModel, name)
            return None if is_property else (path[: depth + 1], names)
        model = _declared_type(model, name)
        if not (isinstance(model, type) and issubclass(model, BaseModel)) or "root" in model.model_fields:
            return None
    return None


def _declared_type(model: Any, name: str) -> Any:
    """A field's type without `| None`. None if a validator or a serializer could change the value."""
    field = getattr(model, "model_fields", {}).get(name)
    if field is None or field.metadata:
        return None
    found = model.__pydantic_decorators__
    if found.field_validators or found.model_validators or found.field_serializers or found.model_serializers:
        return None
    if get_origin(field.annotation) not in (Union, UnionType):
        return field.annotation
    kinds = [kind for kind in get_args(field.annotation) if kind is not NoneType]
    return kinds[0] if len(kinds) == 1 else None


def choices(tool: BaseTool, name: str) -> list[Any] | None:
    """The only values that an argument can have, if it is an enum or a `Literal`. Otherwise None."""
    if isinstance(tool.args_schema, dict):
        rule = tool.args_schema.get("properties", {}).get(name)
        converts = isinstance(tool, DirectTool) and tool.bind_arguments
        if converts or not isinstance(rule, dict) or "enum" not in rule:
            return None
        return [*rule["enum"], *([rule["default"]] if "default" in rule else [])]
    kind = _declared_type(tool.args_schema, name)
    is_enum = isinstance(kind, type) and issubclass(kind, Enum)
    if not is_enum and get_origin(kind) is not Literal:
        return None
    return [one.value if isinstance(one, Enum) else one for one in (kind if is_enum else get_args(kind))]

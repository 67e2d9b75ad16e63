"""Lists the public API, with a line for each thing that a program can rely on.

To print the list, run: python -m tests.compatibility.surface
"""

import dataclasses
import importlib
import inspect
from unittest import mock

import typer
from langchain_core.tools import StructuredTool
from pydantic import BaseModel

from steadycrew import Client
from steadycrew.authoring.attachments import AttachedFile, Attachments
from steadycrew.authoring.session import SessionHandle
from steadycrew.authoring.slots import Slots
from steadycrew.cases.format import Case
from steadycrew.cli import app
from steadycrew.client.doctor import Check
from steadycrew.core.costs import CostReport, CostRow, TenantLimit
from steadycrew.core.wire.data import (
    BudgetReport,
    Deletion,
    ErrorInfo,
    Need,
    OpenWait,
    Receipt,
    ToolCall,
    TraceStep,
    Vote,
)
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.schedules import Schedule, ScheduleEntry
from steadycrew.core.wire.stored import AttachmentInfo
from steadycrew.core.wire.tokens import NewToken, Token
from steadycrew.core.wire.views import ApprovalState, ChatTurn, CrewVersion, ServedCrew
from steadycrew.core.wire.waits import Delivery
from steadycrew.crew.file.schema import CrewFile
from steadycrew.server import create_app
from steadycrew.store.encryption.rotation import Rotation
from steadycrew.worker.local.servers import Servers

MODULES = (
    "steadycrew",
    "steadycrew.errors",
    "steadycrew.middleware",
    "steadycrew.server",
    "steadycrew.testing",
    "steadycrew.workflows",
)
# These classes aren't exported, but programs are handed their instances, so their members are public too.
RETURNED = (
    ApprovalState,
    AttachedFile,
    AttachmentInfo,
    Attachments,
    ChatTurn,
    CostReport,
    CostRow,
    TenantLimit,
    CrewVersion,
    NewToken,
    ServedCrew,
    Token,
    BudgetReport,
    Check,
    Decision,
    Deletion,
    Delivery,
    ErrorInfo,
    Need,
    OpenWait,
    Receipt,
    Rotation,
    Schedule,
    ScheduleEntry,
    Servers,
    SessionHandle,
    Slots,
    ToolCall,
    TraceStep,
    Vote,
)
# A crew's other methods and properties are for the worker.
PUBLIC_ON_A_CREW = ("version", "warnings", "describe", "draw", "native_graph")
# Programs get these from steadycrew and never make one, so their constructors aren't public.
NEVER_CONSTRUCTED = (
    "AttachedFile",
    "Attachments",
    "Client",
    "Crew",
    "SessionHandle",
    "Slots",
    "TurnHandle",
    "TurnWorkflow",
)


def _function(name, function):
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}()"
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if one.kind is one.KEYWORD_ONLY else position
        if one.name not in ("self", "cls"):
            yield f"{name}({place}: {one.replace(annotation=one.empty)})"


def _class(name, kind):
    yield (
        f"{name}({', '.join(base.__name__ for base in kind.__bases__)})"
        if issubclass(kind, Exception)
        else name
    )
    is_data = issubclass(kind, BaseModel | dict) or dataclasses.is_dataclass(kind)
    yield from (f"{name}.{field}" for field in inspect.get_annotations(kind) if is_data and field[0] != "_")
    # `Client` has some of its methods from a class of its own package.
    parts = [base for base in kind.__bases__ if base.__module__.startswith("steadycrew.client.")]
    for member, value in [item for part in (*parts, kind) for item in vars(part).items()]:
        if kind.__name__ == "Crew" and member not in PUBLIC_ON_A_CREW:
            continue
        constructs = member == "__init__" and not is_data and kind.__name__ not in NEVER_CONSTRUCTED
        if isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"
        elif (constructs or not member.startswith(("_", "model_"))) and inspect.isroutine(
            getattr(kind, member, None)
        ):
            yield from _function(f"{name}.{member}", getattr(kind, member))


def _commands(name, command):
    yield name
    yield from (f"{name} {option}" for parameter in command.params for option in parameter.opts)
    for child, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {child}", inner)


def _routes():
    document = create_app(mock.Mock(Client)).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"HTTP {method.upper()} {path}")
            given = [one for one in operation.get("parameters", ()) if one["in"] != "path"]
            yield from (f"{route} {one['name']}" for one in given)
    for name in (
        "NewTurn",
        "NewFork",
        "Attachment",
        "Verdict",
        "NewDelivery",
        "NewSchedule",
        "VisibleTurn",
        "VisibleSession",
    ):
        yield from (f"HTTP {name}.{field}" for field in document["components"]["schemas"][name]["properties"])


def surface():
    lines = set(_commands("$ steadycrew", typer.main.get_command(app)))
    lines.update(_routes())
    exported = [(module, name) for module in MODULES for name in importlib.import_module(module).__all__]
    for module, name in exported:
        value = getattr(importlib.import_module(module), name)
        value = value.func if isinstance(value, StructuredTool) else value
        describe = _class if inspect.isclass(value) else _function
        lines.update(describe(f"{module}.{name}", value) if callable(value) else [f"{module}.{name}"])
    for kind in RETURNED:
        lines.update(_class(f"({kind.__name__})", kind))
    for file, model in {"crew file": CrewFile, "case": Case}.items():
        schema = model.model_json_schema()
        for section, definition in {model.__name__: schema, **schema["$defs"]}.items():
            lines.update(f"{file}: {section}.{key}" for key in definition.get("properties", ()))
    return sorted(lines)


if __name__ == "__main__":
    print("\n".join(surface()))

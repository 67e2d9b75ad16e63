"""The stored name and the default of every stored field: python -m tests.compatibility.stored_fields NAME"""

import importlib
import json
import pkgutil
import sys
from pathlib import Path

from pydantic_core import to_jsonable_python

import steadycrew
from steadycrew.core.base import Stored

FOLDER = Path(__file__).with_name("stored-fields")
PACKAGES = ("steadycrew.core", "steadycrew.store", "steadycrew.workflows")


def _default(field):
    if field.is_required():
        return "(required)"
    default = field.get_default(call_default_factory=True)
    return default.wire() if isinstance(default, Stored) else to_jsonable_python(default)


def stored_fields():
    for module in pkgutil.walk_packages(steadycrew.__path__, "steadycrew."):
        if module.name.startswith(PACKAGES):
            importlib.import_module(module.name)
    kinds = [Stored]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {
        kind: {field.alias or name: _default(field) for name, field in kind.model_fields.items()}
        for kind in kinds
        if kind.model_fields and kind.__module__.startswith(PACKAGES) and "[" not in kind.__name__
    }


if __name__ == "__main__":
    lines = sorted(
        f"{json.dumps(kind.__name__)}: {json.dumps(fields)}" for kind, fields in stored_fields().items()
    )
    (FOLDER / f"{sys.argv[1]}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

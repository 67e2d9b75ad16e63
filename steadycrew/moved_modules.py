"""Keeps the old names of moved modules importable.

A module's name can be stored data. LangGraph's checkpoints and users' pickles name the module of each object
in them, and a recorded exception names the module of its class. When you move a module whose classes users'
code can get hold of, add it here, and end it with a call of `keep_stored_name`. Never remove an entry.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "steadycrew.activities.routing": "steadycrew.activities.pipelines.routing",
    # The `steadycrew` command of an existing install imports this.
    "steadycrew.client.cli": "steadycrew.cli",
    "steadycrew.core.data": "steadycrew.core.wire.data",
    "steadycrew.crew.agents": "steadycrew.authoring.agents",
    "steadycrew.crew.context": "steadycrew.authoring.context",
    "steadycrew.crew.plugins": "steadycrew.authoring.plugins",
    "steadycrew.crew.session": "steadycrew.authoring.session",
    "steadycrew.crew.slots": "steadycrew.authoring.slots",
    # Copies of the sample crew interview-questions import this.
    "steadycrew.crew.text": "steadycrew.core.text_files",
    "steadycrew.worker.servers": "steadycrew.worker.local.servers",
}


class _OldNames:
    """An import hook that answers an old name with the module itself, so that its classes stay the same."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = importlib.import_module(MOVED[placeholder.__name__])


def keep_stored_name(module_name: str) -> None:
    """Have a moved module's classes stored under its old name, which workers of earlier releases know too."""
    old_name = next(old for old, new in MOVED.items() if new == module_name)
    module = sys.modules[old_name] = sys.modules[module_name]
    for value in vars(module).values():
        if isinstance(value, type) and value.__module__ == module_name:
            value.__module__ = old_name


def keep_old_names() -> None:
    # Temporal's sandbox imports the package anew for each run of a user's workflow.
    if not any(type(finder).__module__ == __name__ for finder in sys.meta_path):
        sys.meta_path.append(_OldNames())

"""Import the PSE tasks without the engine."""

import importlib
import sys
import types
from pathlib import Path

CONFIGS = Path(__file__).parents[2] / "configs"


def load_task(folder):
    package = types.ModuleType(f"pse_task_{folder.replace('-', '_')}")
    package.__path__ = [str(CONFIGS / folder)]
    sys.modules.setdefault(package.__name__, package)
    sys.path.insert(0, str(CONFIGS))
    try:
        return importlib.import_module(f"{package.__name__}.task")
    finally:
        sys.path.remove(str(CONFIGS))


TASKS = {
    folder: load_task(folder)
    for folder in ("crm-qa", "weekly-review", "follow-up-draft", "interview-questions")
}
QA, REVIEW, DRAFT, INTERVIEW = TASKS.values()


def issues(task, data, artifact):
    state = {
        "task_input": {},
        "task_data": data,
        "plan": "",
        "artifact": artifact,
        "attempts": 0,
        "issues": [],
    }
    return task.verify_fn(state | {"artifact": task.normalize(state)})[0]

"""Tools that any crew can name without writing code."""

from __future__ import annotations

from pathlib import Path

from langchain_core.tools import BaseTool

from steadycrew.authoring.builtin_tools.documents import search_documents_tool
from steadycrew.authoring.builtin_tools.documents.folder import check_folder
from steadycrew.authoring.builtin_tools.files import read_file_tool, write_file_tool
from steadycrew.authoring.builtin_tools.shell import run_bash_tool
from steadycrew.authoring.builtin_tools.sql import query_sql_tool
from steadycrew.authoring.waits import ask_user
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.builtin_tools import BuiltinSettings

NAMES = ("read_file", "write_file", "query_sql", "run_bash", "search_documents", "ask_user")


def can_run_code(name: str, settings: BuiltinSettings, folder: Path) -> bool:
    """Whether the tool lets a model run any code. `write_file` does if it can reach the crew's own Python."""
    if name == "write_file":
        return folder.is_relative_to((folder / Path(settings.root).expanduser()).resolve())
    return name == "run_bash"


def check_on_disk(name: str, settings: BuiltinSettings, folder: Path) -> None:
    """Raise `CrewError` if the tool lacks something that must be there when the crew is loaded."""
    if name == "search_documents":
        check_folder(_documents(settings, folder))


def builtin_tool(name: str, settings: BuiltinSettings, folder: Path) -> BaseTool:
    """Build the tool called `name` for the crew in `folder`. Nothing on disk is touched until a call."""
    root = folder.absolute() / Path(settings.root).expanduser()
    match name:
        case "ask_user":
            return ask_user
        case "read_file":
            return read_file_tool(root, settings)
        case "write_file":
            return write_file_tool(root, settings)
        case "run_bash":
            return run_bash_tool(root, settings)
        case "search_documents":
            return search_documents_tool(_documents(settings, folder), settings)
        case "query_sql":
            if settings.database is None:
                raise CrewError("query_sql has no database. Set `database` to the path of a SQLite file.")
            return query_sql_tool(folder.absolute() / Path(settings.database).expanduser(), settings)
    raise CrewError(f'There is no built-in tool "{name}". Choose from {", ".join(NAMES)}.')


def _documents(settings: BuiltinSettings, folder: Path) -> Path:
    return folder.absolute() / Path(settings.documents).expanduser()

"""Tools to which a crew file gives a name or a description of its own."""

from __future__ import annotations

from steadycrew.core.errors import CrewError
from steadycrew.core.wire.plan import ToolSpec
from steadycrew.crew.code.live import LiveObjects
from steadycrew.crew.file.schema import ToolEntry

# In the source of such a tool, this stands between its import path and its name.
RENAMED = " as "


def spec_of_entry(entry: ToolEntry, live: LiveObjects) -> ToolSpec:
    """The spec of an entry under an agent's `tools`. A tool with another name is added to `live`."""
    if entry.name is None and entry.description is None:
        return live.spec_at(entry.use)
    if ":" not in entry.use and "." not in entry.use:
        raise CrewError(f'only your own tools take a name or a description. Write just "{entry.use}".')
    tool = live.tool_at(entry.use)
    wording = {"name": entry.name or tool.name, "description": entry.description or tool.description}
    # The description is no part of the source, so that a deploy can reword a tool while a turn uses it.
    source = entry.use + RENAMED + wording["name"]
    live.tools.setdefault(source, tool.model_copy(update=wording))
    return live.spec_at(source).model_copy(update=wording)


def original_name(source: str, live: LiveObjects) -> str | None:
    """The name that the tool's own code gives it, if the crew file words the tool itself."""
    path, is_renamed, _ = source.partition(RENAMED)
    return live.tools[path].name if is_renamed and path in live.tools else None

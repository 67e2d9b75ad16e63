"""Rewriting AgentPool's own ways to say things as those of a crew file. docs/moving/agentpool.md lists them.

This works on the YAML's data, before that is checked. It touches only what a crew file could not otherwise
hold, so the two forms can be mixed. What it doesn't recognise is left for the usual checks to report.
"""

from __future__ import annotations

from steadycrew.core.base import Json
from steadycrew.crew.file.agentpool import agents, mcp_servers, missing, models, responses, tools
from steadycrew.crew.file.agentpool.translation import Translation
from steadycrew.crew.file.problems import Problems


def translate_agentpool(data: Json, problems: Problems) -> None:
    """Change `data` in place. Each feature that we lack is an error in `problems`, and is taken out."""
    file = Translation(data, problems)
    missing.refuse(file)
    responses.translate(file)
    mcp_servers.translate(file)
    tools.translate(file)
    models.translate(file)
    agents.translate(file)

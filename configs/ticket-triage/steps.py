"""The steps that need no model. Counts come from here, so a model can't get them wrong."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from tickets import read_csv

from steadycrew import AgentResponse, OrchestratorState
from steadycrew.errors import AgentError, UsageError

SAMPLE = Path(__file__).with_name("tickets.csv")


class Verdict(BaseModel):
    category: Literal["billing", "bug", "account", "feature", "other"]
    urgent: bool
    summary: str = Field(description="The problem, in one short sentence.")


def read_tickets(state: OrchestratorState) -> AgentResponse:
    given = state["turn_input"] or {}
    # A mistyped key would otherwise give a report on the sample.
    if not isinstance(given, dict) or set(given) - {"file", "column"}:
        raise UsageError("This pipeline takes the inputs file and column, and no others.")
    path, column = Path(str(given.get("file", SAMPLE))).expanduser(), str(given.get("column", "text"))
    rows = read_csv(path, column)
    tickets = [row for row in rows if row["text"]]
    if not tickets:
        raise UsageError(f'{path} has no text in a column "{column}". Name yours with --input column=NAME.')
    empty = {"empty_tickets": len(rows) - len(tickets)}
    return AgentResponse(
        "read",
        f"{len(tickets)} tickets",
        data=tickets,
        slots_update=empty,
        slots_tier={"empty_tickets": "turn"},
    )


def tally(state: OrchestratorState) -> dict[str, Any]:
    results = list(zip(state["steps"]["read"], state["input"], strict=True))
    tickets = [{"id": ticket["id"], **result["data"]} for ticket, result in results if not result["error"]]
    failed = [{"id": ticket["id"], **result["error"]} for ticket, result in results if result["error"]]
    if not tickets:
        raise AgentError(f"No ticket could be classified. The first failed with: {failed[0]['message']}")
    return {
        "counts": dict(Counter(ticket["category"] for ticket in tickets).most_common()),
        "urgent": [ticket for ticket in tickets if ticket["urgent"]],
        "tickets": tickets,
        "failed": failed,
        "empty": state["context_slots"].get("empty_tickets", 0),
    }


def report(state: OrchestratorState) -> AgentResponse:
    steps = state["steps"]
    data = steps["tally"]
    rows = "".join(f"\n| {category} | {count} |" for category, count in data["counts"].items())
    parts = ["# Ticket digest", steps["summarise"], f"| Category | Tickets |\n| --- | --- |{rows}"]
    if data["urgent"]:
        parts += [f"## Urgent: {', '.join(ticket['id'] for ticket in data['urgent'])}", steps["escalate"]]
    if data["failed"]:
        parts += ["## Not classified", "\n".join(f"- {one['id']}: {one['type']}" for one in data["failed"])]
    if data["empty"]:
        parts.append(f"Tickets with no text, which were left out: {data['empty']}.")
    return AgentResponse("report", "\n\n".join(parts), data=data)

"""The requests and the responses of LangChain's Agent Inbox: `HumanInterrupt` and `HumanResponse`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from steadycrew.activities.waiting.approvals import RAW_VALUE, refusal_text
from steadycrew.core.base import Json, as_text, jsonable
from steadycrew.core.wire.protocol import Decision

# The flags of a request's config, and the answer of ours that each allows.
_ANSWERS = {"allow_accept": "approve", "allow_edit": "edit", "allow_respond": "value"}
_OTHER_WAYS = {
    "allow_edit": "approve it with other args",
    "allow_respond": "approve it with your answer as value",
}


@dataclass(frozen=True)
class InboxRequest:
    action: str
    args: Json
    config: Json
    description: str

    @property
    def allowed(self) -> list[str]:
        """Rejecting is always possible. So is a response that a program has put together itself."""
        return [*(answer for flag, answer in _ANSWERS.items() if self.config.get(flag)), "reject", RAW_VALUE]

    @property
    def reason(self) -> str:
        reason = self.description or "The graph holds this call for review."
        if self.config.get("allow_accept"):
            return reason
        ways = [way for flag, way in _OTHER_WAYS.items() if self.config.get(flag)]
        choice = ", or ".join([*ways, "reject it"]).capitalize()
        return f"{reason}\n\nA plain approval isn't accepted here. {choice}."

    def response(self, decision: Decision) -> Any:
        """What the graph gets for a decision, or None for a refusal that it has no way to take."""
        if decision.decision != "approve":
            if self.config.get("allow_ignore"):
                return {"type": "ignore", "args": None}
            can_be_told = self.config.get("allow_respond")
            return {"type": "response", "args": refusal_text(decision)} if can_be_told else None
        if isinstance(decision.value, list | dict):
            return decision.value
        if decision.value is not None:
            return {"type": "response", "args": as_text(decision.value)}
        if decision.args is not None:
            return {"type": "edit", "args": {"action": self.action, "args": decision.args}}
        return {"type": "accept", "args": None}


def inbox_requests(value: Any) -> list[InboxRequest]:
    """The requests in an interrupt's value, which is one or a list. A value of another shape has none."""
    try:
        items = jsonable(value if isinstance(value, list | tuple) else [value])
    except ValueError:
        return []
    if not all(map(_is_request, items)):
        return []
    return [
        InboxRequest(
            action=item["action_request"]["action"],
            args=item["action_request"].get("args") or {},
            config=item["config"],
            description=as_text(item.get("description") or ""),
        )
        for item in items
    ]


def answers_all(decision: Decision, requests: list[InboxRequest]) -> bool:
    """Whether the decision's value is the whole of what `interrupt()` is to return, as a program wrote it."""
    if decision.decision not in ("approve", "withdraw") or not isinstance(decision.value, list | dict):
        return False
    return len(requests) == 1 or isinstance(decision.value, list)


def _is_request(item: Any) -> bool:
    match item:
        case {"action_request": {"action": str(name)} as action, "config": dict()}:
            return bool(name) and isinstance(action.get("args"), dict | None)
    return False

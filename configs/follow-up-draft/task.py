"""follow-up-draft: a message for each contact whose follow-up is due."""

from __future__ import annotations

from typing import Any

from crm.database import RECORD_DATES, open_crm, unreadable_dates
from crm.inputs import read_inputs
from crm.report import document, normalize, say

from steadycrew.errors import UsageError

from .candidates import find_candidates
from .drafts import verify_fn

__all__ = ["load_data", "normalize", "render", "verify_fn"]


def load_data(task_input: dict[str, Any]) -> dict[str, Any]:
    inputs = read_inputs(task_input, "limit")
    limit = str(task_input.get("limit", 20))
    if not limit.isdecimal() or int(limit) < 1:
        raise UsageError(f"limit={limit} is not a number of contacts. Give a whole number from 1 up.")
    with open_crm(inputs) as connection:
        unread = unreadable_dates(connection, *RECORD_DATES, "chat_messages.sent_at")
        return inputs.header() | unread | find_candidates(connection, inputs, int(limit))


def render(state: dict[str, Any]) -> str:
    """Each candidate's facts and chat, with a stock opening line to edit."""
    data = state["task_data"]
    parts = []
    if more := data["left_out"]:
        parts.append(
            say(
                data,
                f"{more} more are due. Raise `limit` to see them.",
                f"另有 {more} 位未列出，可调高 `limit`。",
            )
        )
    if not data["candidates"]:
        parts.append(
            say(data, "No follow-up is overdue or due within 7 days.", "没有逾期或 7 天内到期的跟进。")
        )
    for candidate in data["candidates"]:
        name = candidate["name"]
        facts = {
            say(data, "Due", "跟进日期"): candidate["follow_up_date"],
            say(data, "Last interaction", "上次互动"): candidate["last_interaction"],
            say(data, "Note", "备注"): candidate["note"],
        }
        chat = [f"  - {m['sent_at']} {m['direction']}: {m['content']}" for m in candidate["messages"]]
        lines = [f"- {label}: {value}" for label, value in facts.items() if value]
        lines += [say(data, "- Recent chat:", "- 最近聊天:"), *chat] if chat else []
        opening = say(
            data,
            f"> Hi {name}, I was thinking of you. How are things?",
            f"> {name}，最近怎么样？有空聊聊吧。",
        )
        parts += f"## {name}", "\n".join(lines), opening
    return document(data, say(data, "Follow-up drafts", "跟进消息草稿"), *parts)

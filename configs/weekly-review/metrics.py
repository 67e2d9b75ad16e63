"""Each metric's titles, and the other names that a report may call it by."""

from __future__ import annotations

from typing import NamedTuple


class Metric(NamedTuple):
    english: str
    chinese: str
    labels: tuple[str, ...]


_PEOPLE = "(?:contacts?|people)(?: reached| contacted)?"

METRICS = {
    "total_contacts": Metric("Total contacts", "联系人总数", ("contacts in (?:total|all)", "总联系人")),
    "week_interactions": Metric(
        "Interactions this week",
        "本周互动次数",
        ("interactions? this week", "weekly interactions", "本周互动"),
    ),
    "week_contacts": Metric(
        "Contacts this week",
        "本周联系人数",
        (f"{_PEOPLE} this week", "weekly contacts", "本周(?:联系的?人|互动(?:人数|联系人))"),
    ),
    "streak": Metric("Streak in days", "连续互动天数", ("连续(?:互动|联系|打卡|天数)",)),
    "month_contacts": Metric(
        "Contacts this month",
        "本月联系人数",
        (f"{_PEOPLE} this month", "monthly contacts", "本月(?:联系的?人|互动(?:人数|联系人))"),
    ),
    "new_contacts_this_week": Metric(
        "New contacts this week",
        "本周新增联系人",
        ("new contacts?(?: this week)?", "本周新增", "新增?联系人"),
    ),
    "chat_messages_total": Metric(
        "Chat messages", "聊天消息总数", ("total messages", "聊天(?:消息|记录)", "消息总数")
    ),
    "contact_records_total": Metric(
        "Contact records", "联系记录总数", ("total records", "(?:联系|互动)记录", "记录总数")
    ),
    "active_30d": Metric("Active contacts", "活跃联系人", ("active", "(?<!不)活跃")),
    "stale_30d": Metric("Stale contacts", "冷却联系人", ("stale", "inactive", "冷却", "不活跃")),
    "never_interacted": Metric(
        "Never interacted", "从未互动", ("never (?:been )?contacted", "从未(?:联系|互动)")
    ),
    "follow_up_overdue": Metric(
        "Overdue follow-ups",
        "逾期跟进",
        ("overdue follow ups?", "follow ups? (?:are |is )?overdue", "(?:逾期|过期)的?待?跟进", "跟进已?逾期"),
    ),
    "follow_up_due_7d": Metric(
        "Follow-ups due within 7 days",
        "7 天内到期的跟进",
        (
            "follow ups? (?:are |is )?due",
            "upcoming follow ups?",
            "(?:7 天内|即将)(?:到期的?(?:跟进)?|[待需]跟进)",
        ),
    ),
}

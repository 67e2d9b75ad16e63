"""The data-quality checks, and the names that a report may call them by."""

from __future__ import annotations

from typing import NamedTuple


class Check(NamedTuple):
    severity: str
    english: str
    chinese: str
    labels: tuple[str, ...]


_CHATS = "(?:chat messages?|chats?|messages?)"
_CHAT = "(?:聊天(?:记录|消息)?|消息)"

CHECKS = {
    "duplicate_wechat_id": Check(
        "high",
        "WeChat IDs that several contacts share",
        "被多位联系人共用的微信号",
        ("duplicated? wechat ids?", "重复的?微信(?:号| id)", "微信(?:号| id) 重复"),
    ),
    "duplicate_clean_id": Check(
        "high",
        "Cleaned IDs that several contacts share",
        "清洗后被多位联系人共用的微信号",
        (
            "duplicated? clean(?:ed)? (?:wechat )?ids?",
            "重复的?清洗后?的?(?:微信号| id)",
            "清洗后?的?(?:微信号| id) 重复",
        ),
    ),
    "orphan_chats": Check(
        "high",
        "Messages whose contact no longer exists",
        "所属联系人已不存在的消息",
        (f"orphan(?:ed)? {_CHATS}", f"孤[立儿]的?{_CHAT}"),
    ),
    "orphan_records": Check(
        "high",
        "Records whose contact no longer exists",
        "所属联系人已不存在的记录",
        ("orphan(?:ed)? (?:contact )?records?", "孤[立儿]的?(?:联系|互动)?记录"),
    ),
    "future_dates": Check(
        "high",
        "Records and messages dated after today",
        "日期晚于今天的记录和消息",
        ("future date[sd]?", "dates? in the future", "未来的?日期"),
    ),
    "unchanged_names": Check(
        "medium",
        "Contacts whose name is still their WeChat ID",
        "名字仍是微信号的联系人",
        ("un(?:changed| renamed) (?:names?|contacts?)", "names? never changed", "未(?:改名|重命名)"),
    ),
    "chats_without_contact": Check(
        "medium",
        "Messages that were never linked to a contact",
        "从未关联到联系人的消息",
        (f"{_CHATS} with(?:out(?: a)?| no) contacts?", f"(?:无|没有|未关联)联系人的?{_CHAT}"),
    ),
    "dates_before_2000": Check(
        "medium",
        "Records and messages dated before 2000",
        "日期早于 2000 年的记录和消息",
        ("dated? before 2000", "pre 2000 dates?", "2000 年[以之]?前的?日期", "早于 2000 年的?日期"),
    ),
    "unreadable_dates": Check(
        "medium",
        "Records and messages with a date that is absent or malformed",
        "日期缺失或格式有误的记录和消息",
        ("(?:unreadable|invalid) dates?", "无法识别的?日期"),
    ),
    "missing_clean_id": Check(
        "low",
        "Contacts whose WeChat ID has no cleaned form",
        "微信号尚未清洗的联系人",
        ("missing clean(?:ed)? (?:wechat )?ids?", "clean ids? missing", "缺[少失]清洗后?的?(?:微信号| id)"),
    ),
    "empty_records": Check(
        "low",
        "Records with no text",
        "没有内容的记录",
        ("empty (?:contact )?records?", "空白?的?(?:联系|互动)?记录"),
    ),
    "empty_chats": Check(
        "low", "Messages with no text", "没有内容的消息", (f"empty {_CHATS}", f"空白?的?{_CHAT}")
    ),
    "records_far_from_chats": Check(
        "info",
        "Records more than a day from every chat with their contact",
        "与该联系人的每次聊天都相隔一天以上的记录",
        ("records? far from (?:any )?chats?", "date mismatch(?:es)?", "日期不(?:匹配|一致|符)"),
    ),
    "chats_without_record": Check(
        "info",
        "Contacts who have chats but were never given a record",
        "聊过天却从未建立记录的联系人",
        (f"{_CHATS} (?:with(?:out(?: a)?| no)|but no) records?", "有聊天但?(?:无|没有)记录"),
    ),
}

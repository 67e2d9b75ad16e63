import json
import re

import pytest
from ruamel.yaml import YAML

from tests.support.pse_tasks import CONFIGS, DRAFT, INTERVIEW, QA, REVIEW, TASKS, issues


@pytest.mark.parametrize("folder", TASKS)
class TestEveryTask:
    @pytest.mark.parametrize("language", ["en", "zh"])
    def test_the_report_with_no_model_passes(self, folder, language):
        task = TASKS[folder]
        data = json.loads(json.dumps(task.load_data({"language": language, "message": ""})))
        assert issues(task, data, task.render({"task_data": data})) == []

    @pytest.mark.parametrize("report", ["", " \n", "# Report\n\nAll is well."])
    def test_an_empty_report_fails(self, folder, report):
        assert issues(TASKS[folder], TASKS[folder].load_data({}), report)

    def test_the_script_gives_a_wrong_draft_and_then_a_fix(self, folder):
        task, script = TASKS[folder], YAML(typ="safe").load(CONFIGS / folder / "script.yaml")
        data = task.load_data({})
        (draft,), (fix,) = script["specialist"], script["fixer"]
        assert re.search(draft["when"], json.dumps(data))
        assert issues(task, data, draft["say"])
        assert issues(task, data, fix["say"]) == []


def test_a_report_on_the_sample_says_so_once():
    state = {"task_data": QA.load_data({}), "artifact": "```markdown\n# Report\n```"}
    marked = QA.normalize(state)
    assert "sample data" in marked and "```" not in marked
    assert QA.normalize(state | {"artifact": marked}) == marked


FINDINGS = QA.load_data({})
for finding in FINDINGS["findings"]:
    finding["count"] = {"orphan_chats": 13, "duplicate_wechat_id": 2}.get(finding["check"], 0)

QA_LAYOUTS = [
    "| Check | Severity | Count |\n|---|---|---|\n| `orphan_chats` | high | {a} |\n"
    "| duplicate_wechat_id | high | {b} |",
    "| # | Count | Check |\n|-|-|-|\n| 1 | **{a}** | Orphan chats |\n| 2 | {b} | Duplicate WeChat IDs |",
    "| | orphan_chats | duplicate_wechat_id |\n|-|-|-|\n| Count | {a} | {b} |",
    "Check | Count | Check | Count\n-|-|-|-\norphan_chats | {a} | duplicate_wechat_id | {b}",
    "1. **orphan\\_chats** (high): {a}\n2. **duplicate_wechat_id** (high): {b}, such as wxid_sample01",
    "* orphan_chats (chats with no contact): {a} messages from 1 person\n* {b} duplicate WeChat IDs",
    "### 1. Orphan chats\n\n- Severity: high\n- Count: {a}\n\n### 2. duplicate_wechat_id\n\nCount: {b}",
    "On 2026-03-19 we found {a} orphaned messages and {b} duplicate WeChat IDs, but no empty records.",
    "Orphan chats and duplicate WeChat IDs number {a} and {b} respectively. Fix orphan chats in 2 weeks.",
    "Of 321 messages, {a} of 321 are orphan chats (4%). duplicate_wechat_id={b}.",
    "| 检查项 | 级别 | 数量 |\n|---|---|---|\n| 孤立聊天记录 | 高 | {a} 条 |\n| 重复微信号 | 高 | {b} 组 |",
    "1、孤儿消息：{a}条\n2、微信号重复：{b}组",
    "本次扫描发现{a}条孤立消息，{b}个重复的微信号。",
    "其中orphan_chats有{a}条，duplicate_wechat_id有{b}组。",
]


@pytest.mark.parametrize("layout", QA_LAYOUTS)
def test_counts_are_bound_to_their_checks_in_any_layout(layout):
    assert issues(QA, FINDINGS, layout.format(a=13, b=2)) == []
    assert len(issues(QA, FINDINGS, layout.format(a=2, b=13))) == 2
    for wrong in (3, 1, 130, 113, "13.5", "1,013"):
        (issue,) = issues(QA, FINDINGS, layout.format(a=wrong, b=2))
        assert issue.startswith("orphan_chats is 13")


@pytest.mark.parametrize(
    "extra, blamed",
    [
        ("In short, there are 12 orphan chats.", "gives 12"),
        ("- empty_records: 4", "empty_records is 0"),
        ("- invalid_phones: 4", "invalid_phones"),
        ("For example wxid_sample0.", "wxid_sample0"),
        ("See contact #77.", "#77"),
    ],
)
def test_a_right_table_does_not_excuse_a_false_claim(extra, blamed):
    (issue,) = issues(QA, FINDINGS, f"{QA_LAYOUTS[0].format(a=13, b=2)}\n\n{extra}")
    assert blamed in issue


def test_an_id_in_the_advice_is_not_a_count():
    advice = "For orphan_chats restore contact 901. Or clear orphan_chats WHERE contact_id = 901."
    assert issues(QA, FINDINGS, f"{QA_LAYOUTS[0].format(a=13, b=2)}\n\n{advice}") == []


def test_a_small_count_may_be_a_word():
    assert issues(QA, FINDINGS, "There are 13 orphan chats and two duplicate WeChat IDs.") == []
    assert issues(QA, FINDINGS, "There are 13 orphan chats and three duplicate WeChat IDs.")


WEEK = REVIEW.load_data({})
WEEK["stalest"] = WEEK["stalest"][:1] + [row for row in WEEK["stalest"] if row["name"] == "示例乙"]
WEEK["follow_ups"] = WEEK["follow_ups"][:1]

METRIC_LAYOUTS = [
    "\n".join(f"- {key}: {{{key}}}" for key in WEEK["metrics"]),
    "You have {total_contacts} contacts in total. There were {week_interactions} interactions this week with "
    "{week_contacts} people this week, a {streak}-day streak, and {month_contacts} contacts this month. "
    "You made {new_contacts_this_week} new contact. The CRM holds {chat_messages_total} chat messages and "
    "{contact_records_total} contact records. {active_30d} were active in the last 30 days, {stale_30d} are "
    "stale (30+ days), and {never_interacted} have never been contacted. {follow_up_overdue} follow-ups are "
    "overdue and {follow_up_due_7d} follow-ups are due within 7 days.",
    "联系人总数{total_contacts}人，本周互动{week_interactions}次，本周联系人数{week_contacts}，连续互动{streak}天。"
    "本月联系人{month_contacts}位，本周新增{new_contacts_this_week}位。聊天消息{chat_messages_total}条，"
    "联系记录{contact_records_total}条。近30天活跃{active_30d}人，不活跃{stale_30d}人，从未互动{never_interacted}人。"
    "逾期跟进{follow_up_overdue}项，7天内到期{follow_up_due_7d}项。",
]
PEOPLE_LAYOUTS = [
    "| # | Contact | Days | Last seen |\n|-|-|-|-|\n| 1 | Pia Example | {a} | 2025-03-19 |\n"
    "| 2 | 示例乙 | {b} | |\n\n"
    "| Who | Due |\n|-|-|\n| Noor Sample | 2026-03-{d:02} |",
    "| | Pia Example | 示例乙 |\n|-|-|-|\n| Days | {a} | {b} |\n\nNoor Sample is due on {d} March.",
    "## Cooling Relationships\n- **Pia Example** (clients): {a} days\n- 示例乙, friends, {b} days\n\n"
    "## Next Steps\n- Noor Sample: 12 days overdue, due March {d}, 2026\n- Call Pia this week",
    "It is {a} days since you spoke to Pia Example, and 示例乙 has been quiet for {b} days. "
    "Noor Sample was due on 2026-03-{d:02}.",
    "Pia Example已经{a}天没联系，示例乙也有{b}天了。Noor Sample的跟进日期是3月{d}日。",
]


def week_report(metrics=METRIC_LAYOUTS[0], people=PEOPLE_LAYOUTS[0], **changes):
    return f"{metrics}\n\n{people}".format(**WEEK["metrics"] | {"a": 365, "b": 58, "d": 7} | changes)


@pytest.mark.parametrize("layout", METRIC_LAYOUTS)
def test_every_metric_is_bound_to_its_value(layout):
    assert issues(REVIEW, WEEK, week_report(layout)) == []
    assert len(issues(REVIEW, WEEK, week_report(layout, active_30d=18, stale_30d=21))) == 2
    for key, value in WEEK["metrics"].items():
        (issue,) = issues(REVIEW, WEEK, week_report(layout, **{key: f"1{value}"}))
        assert issue.startswith(key)


@pytest.mark.parametrize("layout", PEOPLE_LAYOUTS)
def test_days_and_dates_are_bound_to_their_contacts(layout):
    assert issues(REVIEW, WEEK, week_report(people=layout)) == []
    assert len(issues(REVIEW, WEEK, week_report(people=layout, a=58, b=365))) == 2
    (issue,) = issues(REVIEW, WEEK, week_report(people=layout, d=17))
    assert "follow-up date is 2026-03-07" in issue


@pytest.mark.parametrize(
    "extra, name",
    [
        ("| zed | 2026-03-09 |", "zed"),
        ("\n- Pia Example: 365 days\n- Zed: 40 days", "Zed"),
        ("\nZed Invented has been quiet for 40 days.", "Zed Invented"),
        ("\nAlso reach out to Zed.", "Zed"),
        ("\nThink of Pia Example and Zed Invented.", "Zed Invented"),
        ("\nPia Examples: 365 days", "Pia Examples"),
        ("\n张三已经40天没联系了。", "张三"),
        ("\n建议尽快联系李四。", "李四"),
    ],
)
def test_an_invented_contact_is_caught(extra, name):
    (issue,) = issues(REVIEW, WEEK, f"{week_report()}\n{extra}")
    assert issue.startswith(f'"{name}" is not one of the contacts')


@pytest.mark.parametrize(
    "extra",
    [
        "# Weekly Relationship Review: 2026-03-19",
        "## Week Starting March 16",
        "18 of your 48 contacts are stale.",
        "## Highlights\n- Noor Sample: overdue since 2026-03-07\n- Momentum: strong",
        "## Top 15 Stale Contacts (Over 30 Days)",
        "**Suggested Actions**\n1. Message Pia Example today.\n2. Set aside 20 minutes on Friday.",
        "You have 16 friends and 8 clients. Call 2 friends, and plan for Spring Festival.",
        "## 下周建议\n1. 优先联系示例乙，问候近况。\n2. 联系许久未见的朋友。",
    ],
)
def test_ordinary_writing_is_not_held_against_a_review(extra):
    assert issues(REVIEW, WEEK, f"{week_report()}\n\n{extra}") == []


def test_a_wrong_group_size_is_caught():
    (issue,) = issues(REVIEW, WEEK, f"{week_report()}\n\nfriends: 6, family: 8")
    assert "friends is 16" in issue


DUE = DRAFT.load_data({"limit": 2})
NOOR = {"name": "Noor Sample", "note": "Send the reading list", "due": "2026-03-07"}
BEN = {"name": "Ben Example", "note": "Ask how the move went", "due": "2026-03-16"}
DRAFT_LAYOUTS = [
    (
        "# Drafts for Noor Sample and Ben Example\n\n",
        "## {name}\n- Due: {due}\n- Note: {note}\n\n> {text}\n\n",
    ),
    ("| Note | Contact | Due | Draft |\n|-|-|-|-|\n", "| {note} | {name} | {due} | {text} |\n"),
    ("", "1. **{name}** ({due}; {note})\n   {text}\n"),
    ("", 'For {name}, due {due} ({note}), send "{text}" '),
    ("# 跟进草稿\n", "### {name}\n跟进日期：{due}\n备注：{note}\n草稿：{text}\n"),
]


@pytest.mark.parametrize("opening, layout", DRAFT_LAYOUTS)
@pytest.mark.parametrize("text", ["Hi! How have you been lately?", "好久不见，最近怎么样？"])
def test_each_draft_is_bound_to_its_contact(opening, layout, text):
    def check(*people):
        return "\n".join(
            issues(DRAFT, DUE, opening + "".join(layout.format(**{"text": text} | p) for p in people))
        )

    assert check(NOOR, BEN) == ""
    assert "Ben Example" in check(NOOR)
    assert check(NOOR | {"note": BEN["note"]}, BEN | {"note": NOOR["note"]}).count("must quote") == 2
    assert "2026-03-16" in check(NOOR | {"due": BEN["due"]}, BEN)
    assert "no message" in check(NOOR, BEN | {"text": ""})
    assert "Zed Invented" in check(NOOR, BEN, BEN | {"name": "Zed Invented"})


PYTHON = INTERVIEW.load_data({"subject": "python"})
QUESTION_LAYOUTS = [
    "### Question {n}\n- **Topic:** {topic}\n- **Difficulty:** {level}\n\n{text}\n\n**Answer:** {answer}\n",
    "{n}. [{level}] [{topic}] {text}\n   Answer: {answer}\n1. A first step\n2. A second step\n",
    "## {level}\n### Q{n}: {text}\nTopic: {topic}\n#### Answer\n{answer}\n",
    "Question {n} ({level}, {topic}): {text} Answer: {answer}\n",
    "**Q{n}.** Topic: {topic} | Difficulty: {level}\n{text}\nA: {answer}\n",
    "Topic: {topic}\nDifficulty: {level}\nQuestion: {text}\nAnswer: {answer}\n",
    "| {n} | {topic} | {level} | {text} | {answer} |",
    "### 第{n}题\n主题：{topic}\n难度：{chinese}\n题目：{text}\n参考答案：{answer}\n",
    "{n}、【{chinese}】【{topic}】{text}\n答案：{answer}\n",
]


def question_bank(layout, count=9, **last):
    rows = [
        {"n": n + 1, "topic": PYTHON["topics"][n % 8], "text": f"What is point {n}?", "answer": "It is so."}
        | {"level": ("easy", "medium", "hard")[n % 3], "chinese": ("简单", "中等", "困难")[n % 3]}
        for n in range(count)
    ]
    rows[-1] |= last
    header = (
        "| # | Topic | Difficulty | Question | Answer |\n|-|-|-|-|-|\n" if layout[0] == "|" else "# Bank\n"
    )
    return header + "\n".join(layout.format(**row) for row in rows)


@pytest.mark.parametrize("layout", QUESTION_LAYOUTS)
def test_questions_are_checked_in_any_layout(layout):
    def check(count=9, **last):
        return "\n".join(issues(INTERVIEW, PYTHON, question_bank(layout, count, **last)))

    assert check() == ""
    assert check(11) == ""
    assert "checklist" in check(topic="Kubernetes", text="Is it like asyncio?")
    assert "checklist" in check(topic="Generators in Rust")
    assert "3 hard questions, and the report has 2" in check(8)
    assert "3 easy questions, and the report has 4" in check(level="easy", chinese="简单")
    assert "repeats question 1" in check(text="What is point 0?")
    assert "asks nothing" in check(text="")
    assert "no code" in check(text="Write a function that adds.")


def test_a_question_needs_an_answer_and_code_may_be_one():
    layout = QUESTION_LAYOUTS[0]
    assert "no answer" in issues(INTERVIEW, PYTHON, question_bank(layout, answer=""))[0]
    unclosed = "\n```python\n# Question 10\ndef add(a, b): return a + b"
    assert issues(INTERVIEW, PYTHON, question_bank(layout, text="Write a function.", answer=unclosed)) == []


def test_a_list_of_topics_is_not_a_question_bank():
    (issue,) = issues(INTERVIEW, PYTHON, "\n".join(f"- {topic}" for topic in PYTHON["topics"]))
    assert "no questions" in issue

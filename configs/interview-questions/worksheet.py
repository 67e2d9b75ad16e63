"""The report with no model: stock questions on the checklist's topics, and what to listen for."""

from __future__ import annotations

from itertools import cycle
from typing import Any

_ENGLISH = (
    ("In your own words, what is the purpose of {}?", "A correct definition and one concrete use."),
    ("Describe a time when you worked with {}.", "The problem, their own part in it, and the result."),
    ("What do beginners get wrong about {}?", "A real mistake, its cause, and how to avoid it."),
    ("When would you choose something other than {}?", "An alternative, with the costs of both."),
    ("How do you test work that relies on {}?", "Edge cases, failure paths, and what they would not fake."),
    ("Talk through a fault that you traced to {}.", "Evidence before guesses, the root cause, and a check."),
    ("What happens beneath the surface of {}?", "The mechanism, and a behaviour that it explains."),
    ("With a hundred times the load, what changes about {}?", "The first bottleneck, and how to measure it."),
    ("How would you change a live system's use of {}?", "Small steps, monitoring, and a way back."),
)
_CHINESE = (
    ("请用自己的话说明 {} 的用途。", "定义准确，并能举出具体用法。"),
    ("请讲一次你用到 {} 的经历。", "说清问题、本人的贡献和结果。"),
    ("初学者对 {} 常有哪些误解？", "真实的错误、成因和避免方法。"),
    ("什么情况下你不会选择 {}？", "给出替代方案，并比较两者的代价。"),
    ("你如何测试依赖 {} 的工作？", "边界情况、失败路径，以及哪些不该模拟。"),
    ("请讲一次与 {} 有关的故障排查。", "先看证据再猜测，找到根因并加以验证。"),
    ("{} 的底层是如何运作的？", "讲清机制，并能用它解释一种现象。"),
    ("负载增长百倍后，{} 方面要做哪些改变？", "指出最先出现的瓶颈和测量方法。"),
    ("如何在不停机的前提下调整 {} 的用法？", "小步推进，有监控，可回退。"),
)
_LAYOUTS = {
    "en": (
        "# Interview worksheet: {source}\n\nStock questions. Each answer says what to listen for.\n\n"
        "The checklist is {topics}.",
        "### Question {}\n\n- Topic: {}\n- Difficulty: {}\n- Type: concept\n\n{}\n\n**Answer:** {}",
        ("easy", "medium", "hard"),
        _ENGLISH,
    ),
    "zh": (
        "# 面试提纲：{source}\n\n以下为通用问题，每题附有评判要点。\n\n清单包括 {topics}。",
        "### 第 {} 题\n\n- 主题：{}\n- 难度：{}\n- 类型：概念题\n\n{}\n\n**答案：** {}",
        ("简单", "中等", "困难"),
        _CHINESE,
    ),
}


def render(state: dict[str, Any]) -> str:
    data = state["task_data"]
    opening, layout, levels, stock = _LAYOUTS[data["language"]]
    parts = [opening.format(source=data["source"], topics=", ".join(data["topics"]))]
    for index, ((question, answer), topic) in enumerate(zip(stock, cycle(data["topics"]))):
        parts.append(
            layout.format(index + 1, topic, levels[index // 3], question.format(f"“{topic}”"), answer)
        )
    return "\n\n".join(parts) + "\n"

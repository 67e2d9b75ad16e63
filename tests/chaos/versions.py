"""The versions of the crew that rolling deploys bring in, and what the policy of each says.

Version N adds the gated tool `wire_N` and the free tool `export_N`. It bans the earlier `export` tools, and
lowers the amount above which a refund needs approval. The tools that wait or have rules are added to each
version here, so that a run can leave them out.
"""

import shutil
from pathlib import Path

from ruamel.yaml import YAML

_CREW = Path(__file__).with_name("crew")
TOOL_PRICE = 0.01
# The rule of `disburse`.
ROLE = "finance"
PEOPLE_NEEDED = 2
_REMIT_LIMIT = 60


def needs_approval(call, version):
    limits = {"pay": 0, "wire": 0, "disburse": 0, "refund": _refund_limit(version), "remit": _REMIT_LIMIT}
    return call.tool in limits and call.amount > limits[call.tool]


def is_banned(tool, version):
    return tool in [f"export_{earlier}" for earlier in range(1, version)]


def _refund_limit(version):
    return max(60 - 10 * version, 10)


def write_crew(version, folder, *, waits):
    shutil.copytree(_CREW, folder, ignore=shutil.ignore_patterns("__pycache__"))
    yaml = YAML()
    crew = yaml.load(_CREW / "crew.yaml")
    rules = crew["policy"]["tools"]
    for number in range(2, version + 1):
        for agent in ("clerk", "analyst"):
            crew["agents"][agent]["tools"] += [f"tools:wire_{number}", f"tools:export_{number}"]
        rules[f"wire_{number}"] = {"approval": "always", "cost_usd": TOOL_PRICE}
        rules[f"export_{number}"] = {"cost_usd": TOOL_PRICE}
        rules[f"export_{number - 1}"] = {"allow": False}
    rules["refund"]["approval"] = f"args.amount > {_refund_limit(version)}"
    if waits:
        _add_waits(crew)
    yaml.dump(crew, folder / "crew.yaml")


def _add_waits(crew):
    for agent in ("clerk", "analyst"):
        crew["agents"][agent]["tools"] += ["waiting:remit", "waiting:pause", "waiting:disburse", "ask_user"]
    rule = {"when": "always", "role": ROLE, "count": PEOPLE_NEEDED, "not_requester": True}
    crew["policy"]["tools"].update(
        remit={"approval": f"args.amount > {_REMIT_LIMIT}", "cost_usd": TOOL_PRICE},
        pause={"cost_usd": TOOL_PRICE},
        ask_user={"cost_usd": TOOL_PRICE},
        disburse={"approval": [rule], "cost_usd": TOOL_PRICE},
    )

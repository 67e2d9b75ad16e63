"""The inputs that every CRM task takes."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from steadycrew.errors import UsageError

# The sample's reports are the same on any day, which lets a script answer for the model.
SAMPLE_TODAY = date(2026, 3, 19)


@dataclass(frozen=True)
class Inputs:
    db: Path | None
    zone: ZoneInfo
    today: date
    language: str

    def header(self) -> dict[str, Any]:
        """The fields with which every task's data begins."""
        return {
            "source": self.db.name if self.db else "the generated sample CRM",
            "sample": self.db is None,
            "today": self.today.isoformat(),
            "timezone": self.zone.key,
            "language": self.language,
        }


def read_inputs(task_input: dict[str, Any], *own: str) -> Inputs:
    """Check the shared inputs. `own` names those that the task reads itself."""
    known = ["db", "timezone", "today", "language", "mode", *own]
    for key, value in task_input.items():
        if key == "message":
            continue
        # A mistyped or empty db would otherwise give a report on the sample.
        if key not in known:
            raise UsageError(f'This task has no input "{key}". It takes {", ".join(known)}.')
        if value is None or value == "":
            raise UsageError(f"The input {key} is empty. Give it a value, or leave it out.")
    db = Path(str(task_input["db"])).expanduser().absolute() if "db" in task_input else None
    zone = _zone(str(task_input.get("timezone", "UTC")))
    today = datetime.now(zone).date() if db else SAMPLE_TODAY
    if "today" in task_input:
        try:
            today = date.fromisoformat(str(task_input["today"]))
        except ValueError:
            raise UsageError(f"today={task_input['today']} is not a date. Write it as YYYY-MM-DD.") from None
    language = str(task_input.get("language", "en")).lower()
    if language not in ("en", "zh"):
        raise UsageError(f"language={language} is not offered. Use en or zh.")
    return Inputs(db, zone, today, language)


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"timezone={name} is unknown. Use an IANA name, such as Asia/Shanghai.") from None

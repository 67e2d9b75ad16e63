"""Get the findings from a CRM that runs the checks itself."""

from __future__ import annotations

from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from pydantic import BaseModel, Field, ValidationError

from steadycrew.errors import UsageError

_PATH = "/api/qa/report"
_MAX_BYTES = 2_000_000


class _Finding(BaseModel):
    check: str = Field(min_length=1)
    severity: str
    count: int = Field(ge=0)
    description: str | None = None
    samples: list[Any] | None = None


class _Report(BaseModel):
    summary: Any = None
    findings: list[_Finding]


def fetch(url: str) -> tuple[str, Any, list[dict[str, Any]]]:
    """The address (without its query, which may hold a token), the summary and the findings."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise UsageError("url= must be an http or https address with no user name or password in it.")
    parts = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH, fragment="")
    source = parts._replace(query="").geturl()
    try:
        with urlopen(parts.geturl(), timeout=30) as response:
            body = response.read(_MAX_BYTES + 1)
    except (OSError, HTTPException, ValueError) as error:
        raise UsageError(
            f"GET {source} failed: {error}. Check that the CRM is running, or use db=."
        ) from None
    if len(body) > _MAX_BYTES:
        raise UsageError(f"{source} sent over {_MAX_BYTES:,} bytes. Have it send fewer samples, or use db=.")
    try:
        report = _Report.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}"
        raise UsageError(f"{source} did not send a QA report ({cause}). Correct url=, or use db=.") from None
    findings = [
        finding.model_dump()
        | {
            "severity": finding.severity.lower(),
            "description": finding.description or "",
            "samples": (finding.samples or [])[:5],
        }
        for finding in report.findings
    ]
    return source, report.summary, findings

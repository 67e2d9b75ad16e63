"""The address at which people reach the console, and its pages."""

from __future__ import annotations

import os
from urllib.parse import quote, urlsplit

from steadycrew.core.errors import UsageError


def public_url() -> str | None:
    """STEADYCREW_URL, with no slash at its end."""
    url = os.environ.get("STEADYCREW_URL", "").strip().rstrip("/")
    if not url:
        return None
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.netloc or parts.query or parts.fragment:
        raise UsageError(f"STEADYCREW_URL must look like https://crew.example.com; got {url!r:.80}.")
    return url


def path_of(*parts: str) -> str:
    return "".join(f"/{quote(part, safe='')}" for part in parts)

"""The command line's logging: to standard error, as JSON lines if STEADYCREW_LOG_FORMAT=json."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

import structlog

from steadycrew.core.display import printable
from steadycrew.core.secrets import redact


class _SafeFormatter(structlog.stdlib.ProcessorFormatter):
    """Hides secrets, and escapes the characters that a terminal would act on."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


def configure_logging(default_level: str) -> None:
    level_name = os.environ.get("STEADYCREW_LOG_LEVEL", default_level).upper()
    level = logging.getLevelNamesMapping().get(level_name, logging.INFO)
    shared: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    as_json = os.environ.get("STEADYCREW_LOG_FORMAT") == "json"
    renderer: Any = (
        structlog.processors.JSONRenderer() if as_json else structlog.dev.ConsoleRenderer(colors=False)
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter(processor=renderer, foreign_pre_chain=shared))
    # At INFO, libraries log what only their own developers need, such as each request's URL. So they log
    # only warnings and errors, unless the level is DEBUG.
    library_level = level if level == logging.DEBUG else max(level, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=library_level)
    logging.getLogger("steadycrew").setLevel(level)
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *names: logging.getLogger(names[0] if names else "steadycrew"),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )

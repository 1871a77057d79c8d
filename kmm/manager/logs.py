"""Log lines: JSON, or readable when they go to a terminal."""

import os
import sys

import structlog
from structlog.typing import Processor

LEVELS = ("debug", "info", "warning", "error")


def configure() -> None:
    level = os.environ.get("KMM_LOG_LEVEL", "").lower() or "info"
    renderer: Processor = structlog.processors.JSONRenderer(default=str)
    if sys.stderr.isatty():
        # Quoting keeps control characters in users' text away from the terminal.
        renderer = structlog.dev.ConsoleRenderer(
            repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level if level in LEVELS else "info"),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    if level not in LEVELS:
        structlog.get_logger().error(f"KMM_LOG_LEVEL must be one of {', '.join(LEVELS)}")

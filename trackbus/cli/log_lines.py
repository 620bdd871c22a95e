"""Log records as single lines on stderr, without secrets."""

import logging
import os
import sys

from producers.urls import redact_urls

log = logging.getLogger("trackbus")


def sanitize_text(text: str) -> str:
    """Remove passwords, and the control characters that a camera's name could contain."""
    return "".join(character if character.isprintable() else " " for character in redact_urls(text))


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        traceback = f"\n{redact_urls(logging.Formatter().formatException(record.exc_info))}" if record.exc_info else ""
        print(f"{level}{sanitize_text(record.getMessage())}{traceback}", file=sys.stderr, flush=True)


def configure_logging() -> None:
    log.handlers = [_LineHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    for library_name in ("kafka", "aiohttp"):  # their errors reach us as exceptions
        logging.getLogger(library_name).setLevel(os.environ.get("TRACKBUS_LIBRARY_LOG", "CRITICAL").upper())
    logging.basicConfig()

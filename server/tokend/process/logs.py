"""Structured logs on standard error: JSON lines, or key=value text on a terminal."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS
        }
        if record.exc_info and record.exc_info[0]:
            # The type and the place, but not the message, which could quote a caller's text.
            frames = traceback.extract_tb(record.exc_info[2])
            fields["exception"] = record.exc_info[0].__name__
            fields["stack"] = [f"{frame.filename}:{frame.lineno}" for frame in frames]
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        if record.exc_info and not record.name.startswith("tokend"):
            message = f"an error in {record.name}"  # Libraries put the exception's text in theirs.
        if self._as_json:
            line = {"time": time, "level": level, "message": message, "pid": record.process, **fields}
            return json.dumps(line, default=str)
        pairs = "".join(f" {key}={json.dumps(value, default=str)}" for key, value in fields.items())
        return f"{time[11:23]} {level:<7} {message}{pairs}"


def configure_logging(level: str, style: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style == "json" or (style == "auto" and not sys.stderr.isatty())))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("tokend").setLevel(level.upper())
    logging.captureWarnings(True)

"""Structured logs on standard error: JSON lines, or key=value text on a terminal."""

import json
import logging
import os
import sys
import threading
import traceback
from datetime import UTC, datetime
from typing import Any

from tokend.process.stderr import nonblocking_stderr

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


class _LossyHandler(logging.Handler):
    """Drops and counts the lines that standard error has no room for. It buffers at most one."""

    def __init__(self) -> None:
        super().__init__()
        self._write = nonblocking_stderr()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._unsent, self._lost = b"", 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception:  # A library's arguments may not fit its format, and logging never raises.
            line = b""
        self.flush()
        if self._unsent or not (sent := self._write(line)):
            self._lost += 1
        else:
            self._unsent = line[sent:]

    def flush(self) -> None:
        """Finishes a line that was cut short, so that the next does not run into it."""
        while self._unsent and (sent := self._write(self._unsent)):
            self._unsent = self._unsent[sent:]

    def take_lost(self) -> int:
        self.acquire()
        try:
            self.flush()
            lost, self._lost = self._lost, 0
        finally:
            self.release()
        return lost


def take_lost_lines() -> int:
    """How many lines this process has dropped since it last asked."""
    return sum(each.take_lost() for each in logging.root.handlers if isinstance(each, _LossyHandler))


def configure_logging(level: str, style: str) -> None:
    handler = _LossyHandler()
    handler.setFormatter(_Formatter(style == "json" or (style == "auto" and not os.isatty(2))))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("tokend").setLevel(level.upper())
    # Python would print these itself, and wait for the reader.
    logging.captureWarnings(True)
    sys.unraisablehook = threading.excepthook = _log_uncaught


def _log_uncaught(hook_arguments: Any) -> None:
    logging.getLogger("tokend").error("an uncaught exception", exc_info=hook_arguments.exc_value)

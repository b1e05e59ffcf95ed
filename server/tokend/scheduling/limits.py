"""Every bound on a worker. Each field is also a flag of `tokend serve`, with its help text here."""

from dataclasses import dataclass, fields

from tokend.text.prompts.request_limits import RequestLimits, flag, flag_name

__all__ = ["KIB", "MIB", "Limits", "Tuning", "flag", "flag_name"]

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class Limits(RequestLimits):
    max_stop_strings: int = flag(64, "Stop strings, or stop ids, per sequence.")
    max_stop_bytes: int = flag(1024, "One stop string.")
    max_streams: int = flag(1024, "gRPC streams per worker.")
    max_sequences: int = flag(16384, "Sequences per decode stream.")
    max_inflight_bytes: int = flag(256 * MIB, "A worker's bodies, queued work, sequences and unread replies.")
    max_working_bytes: int = flag(0, "Memory of all running backends; 0: unlimited.", 0)
    max_queue_bytes: int = flag(64 * MIB, "Work waiting per worker and lane.")
    max_queue_ms: int = flag(2000, "Refuse work that would wait longer.")

    def by_flag(self) -> dict[str, int]:
        return {flag_name(limit.name): getattr(self, limit.name) for limit in fields(self)}


@dataclass(frozen=True, slots=True)
class Tuning:
    batch_bytes: int = flag(256 * KIB, "Work per backend call; 0: no batching.", 0)
    batch_wait_ms: float = flag(0.0, "An idle lane's wait for more work.", 0)
    short_bytes: int = flag(16 * KIB, "Largest request of the short lane.", 0)
    inline_bytes: int = flag(32 * KIB, "Largest batch run on the event loop.", 0)
    chat_cache_bytes: int = flag(128 * MIB, "What a worker may keep of earlier chats; 0: nothing.", 0)

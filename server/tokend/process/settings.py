"""How the processes run. Each field is also a flag of `tokend serve`."""

from dataclasses import dataclass

from tokend.scheduling.limits import MIB, flag


@dataclass(frozen=True, slots=True)
class Lifecycle:
    drain_delay: float = flag(0.0, "Seconds to go on serving after SIGTERM, while reporting not ready.", 0)
    drain_timeout: float = flag(20.0, "Seconds that accepted requests then get to finish.", 0)
    worker_timeout: float = flag(10.0, "Seconds that a worker may be frozen, or over its memory limit.")
    max_overhead_bytes: int = flag(
        512 * MIB,
        "Memory that a worker may keep beyond its limit in flight and its chat cache. 0 means no limit.",
        0,
    )
    max_restart_delay: float = flag(2.0, "Seconds at which the back-off between restarts stops growing.", 0)
    max_connection_age: float = flag(
        0.0, "Seconds after which gRPC clients must reconnect, and so find new replicas. 0 means never.", 0
    )
    watch_interval: float = flag(
        0.0,
        "Seconds between looks at local model, TLS and token files, to reload on a change. 0 means never.",
        0,
    )
    http_timeout: float = flag(
        75.0, "Seconds that a caller may take to send or read, or idle on HTTP/1.1. 0 means no limit.", 0
    )

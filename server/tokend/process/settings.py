"""How the processes run. Each field is also a flag of `tokend serve`."""

from dataclasses import dataclass

from tokend.scheduling.limits import MIB, flag


@dataclass(frozen=True, slots=True)
class Lifecycle:
    drain_delay: float = flag(0.0, "Seconds to serve on, not ready, after SIGTERM.", 0)
    drain_timeout: float = flag(20.0, "Seconds for requests then to finish.", 0)
    worker_timeout: float = flag(10.0, "Seconds that a worker may be frozen or over its memory limit.")
    max_overhead_bytes: int = flag(
        512 * MIB,
        "A worker's memory limit, beyond --max-inflight-bytes plus --chat-cache-bytes; 0: none.",
        0,
    )
    max_restart_delay: float = flag(2.0, "Longest back-off between restarts, in seconds.", 0)
    max_connection_age: float = flag(
        0.0, "Seconds until gRPC clients must reconnect, finding new replicas; 0: never.", 0
    )
    watch_interval: float = flag(
        0.0,
        "Seconds between checks for changed files to reload; 0: never.",
        0,
    )
    http_timeout: float = flag(
        75.0, "Seconds for a handshake, request, reply or idle HTTP/1.1; 0: unlimited.", 0
    )

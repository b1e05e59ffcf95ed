"""What a call costs a server, measured by a caller that is never the limit."""

import contextlib
import re
import struct
import subprocess
from collections import Counter
from dataclasses import dataclass
from statistics import median

import msgspec

from loadtest.bench import callers
from loadtest.bench.lab import WORK, Lab
from loadtest.bench.models import HEADLINE, TITLES
from loadtest.bench.report import number, require_same_ids, table, times
from loadtest.bench.texts import Fresh, digest
from tokend_client.proto.wire_pb2 import EncodeRequest

_MODELS = (HEADLINE, "qwen3", "gptoss")
_VLLM, _GRPC, _HTTP, _GRPCIO = (
    "vllm-rs render",
    "tokend, gRPC",
    "tokend, HTTP",
    "tokend, `--grpc-server grpcio`",
)
# A contender and its calls in flight.
_ROWS = [(_VLLM, 64), (_GRPC, 64), (_HTTP, 64), (_GRPCIO, 64), (_VLLM, 1), (_GRPC, 1)]
_TURN_SECONDS = 0.2


@dataclass
class _Endpoint:
    address: str
    is_grpc: bool
    body: bytes

    def rate(self, calls: int, in_flight: int) -> float:
        (body := WORK / "h2load-body").write_bytes(self.body)
        if self.is_grpc:
            connections = min(in_flight, 4)
            how = [f"-c{connections}", f"-m{in_flight // connections}", "-Hte: trailers"]
            how += ["-Hcontent-type: application/grpc", f"http://{self.address}{callers.ENCODE}"]
        else:
            how = ["--h1", f"-c{in_flight}", "-Hcontent-type: application/json"]
            how += [f"http://{self.address}{callers.COMPLETIONS}"]
        output = subprocess.check_output(["h2load", f"-n{calls}", f"-d{body}", *how], text=True, timeout=120)
        rate = re.search(r"finished in \S+, ([\d.]+) req/s", output)
        if not rate or f"status codes: {calls} 2xx" not in output:
            raise SystemExit(f"h2load's calls failed:\n{output}")
        return float(rate[1])


def measure(lab: Lab) -> str:
    rates = [_rates(lab, model) for model in _MODELS]

    def cell(rates: dict[tuple[str, int], float], name: str, in_flight: int) -> str:
        if (rate := rates.get((name, in_flight))) is None:
            return ""
        return number(rate) + f" ({times(rate, rates[_VLLM, in_flight])})" * (name != _VLLM)

    rows = [[*row, *(cell(each, *row) for each in rates)] for row in _ROWS]
    return f"""
## Short calls

Unary 256 B calls a second from `h2load`, which repeats one text: these are **cache hits**, and measure the
cost of a call. HTTP, which `vllm-rs` is called by, is `{callers.COMPLETIONS}`.

{table(["", "In flight", *(TITLES[model] for model in _MODELS)], rows)}
"""


def _rates(lab: Lab, model: str) -> dict[tuple[str, int], float]:
    text = Fresh().take(256, 100)[-1]
    message = EncodeRequest(text=text.encode()).SerializeToString()
    framed = struct.pack(">BI", 0, len(message)) + message
    body = msgspec.json.encode({"model": model, "max_tokens": 1, "prompt": text})
    with contextlib.ExitStack() as stack:
        servers = {_GRPC: stack.enter_context(lab.tokend(model=model))}
        if model == HEADLINE:
            servers[_GRPCIO] = stack.enter_context(lab.tokend("--grpc-server=grpcio"))
        endpoints = {name: _Endpoint(server.address, True, framed) for name, server in servers.items()}
        endpoints[_HTTP] = _Endpoint(servers[_GRPC].http, False, body)
        endpoints[_VLLM] = _Endpoint(stack.enter_context(lab.vllm_rs(model=model)).address, False, body)

        with servers[_GRPC].client() as client:
            digests = {_GRPC: digest([client.encode(text).buffer])}
        for name in (_HTTP, _VLLM):
            with callers.http_caller(endpoints[name].address) as exchange:
                reply = exchange(callers.http_request(callers.COMPLETIONS, model, prompt=text))
            digests[name] = digest([callers.rendered_ids(reply)])
        require_same_ids(digests)

        # Each turn is sized by the one before it, and the first two only warm up.
        rates = {row: [0.0] for row in _ROWS if row[0] in endpoints}
        sent: Counter[str] = Counter()
        for _ in range(lab.size(9, 3)):
            for (name, in_flight), seen in rates.items():
                calls = max(256, int(seen[-1] * _TURN_SECONDS))
                seen.append(endpoints[name].rate(calls, in_flight))
                sent[name] += calls
        # gRPC's failures are HTTP successes, so h2load cannot see them.
        for name, server in servers.items():
            answered = server.metric("tokend_requests_total", method="Encode", status="OK")
            if answered != sent[name] + (name == _GRPC):
                raise SystemExit(f"{name} answered {answered:.0f} of h2load's {sent[name]} calls")
    return {row: median(seen[3:]) for row, seen in rates.items()}

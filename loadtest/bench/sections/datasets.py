"""`tokend encode --jsonl` with no server, and `fit_tokens` against one encode of the same chat."""

import io
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness.server import TOKEND
from loadtest.bench.lab import SERVER_CORE, Lab, pinned
from loadtest.bench.report import number, require_same_ids, table, times
from loadtest.bench.texts import KB, Fresh, digest
from tokend_client import Client

_MESSAGES, _MESSAGE_BYTES = 1001, 256
# The share of a chat's ids that may stay. The more stays, the more is rendered again.
_SHARES = (0.1, 0.95)
_STATES = ("New", "Sent again", "A third time (**reuse**)")


def measure(lab: Lab) -> str:
    with lab.tokend() as server, lab.tokend() as other, server.client() as client, other.client() as judge:
        short, long = (_dataset_rate(lab, judge, size) for size in (256, 4 * KB))
        seconds = _fit_seconds(client, judge, lab.size(4, 1))
    rows = [
        [
            state,
            1000 * seconds[state, None],
            *(times(seconds[state, s], seconds[state, None]) for s in _SHARES),
        ]
        for state in _STATES
    ]
    return f"""
## Data sets and fitting

`tokend encode --jsonl --source`, on one core and start-up aside, encodes {number(long)} MB/s of text in 4 KB
rows, and {number(short)} MB/s in 256 B rows.

`fit_tokens` on {_MESSAGES:,} messages of {_MESSAGE_BYTES} B, against one `encode_chat` of them:

{table(["Chat", "Encode, ms", *(f"Fit to {share:.0%}" for share in _SHARES)], rows)}
"""


def _dataset_rate(lab: Lab, judge: Client, row_bytes: int) -> float:
    fresh = Fresh()
    texts = fresh.take(row_bytes, lab.size(fresh.left(row_bytes), 2048 * KB // row_bytes))
    with tempfile.TemporaryDirectory() as folder:
        # The clock starts when the first file's one row comes out, which is after start-up.
        (first := Path(folder, "first")).write_text('{"text": "Hi"}\n')
        (data := Path(folder, "data")).write_text(
            "".join(json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(texts))
        )
        flags = ["--jsonl", f"--source={lab.model()}", f"--file={first}", f"--file={data}"]
        with subprocess.Popen(
            [*pinned(SERVER_CORE), *TOKEND, "encode", *flags], stdout=subprocess.PIPE
        ) as run:
            assert isinstance(run.stdout, io.BufferedReader)
            run.stdout.readline()
            started = ended = time.perf_counter()
            chunks = []
            while chunk := run.stdout.read1(1 << 20):
                chunks.append(chunk)
                ended = time.perf_counter()
    batches = (judge.encode_batch(texts[start : start + 1000]) for start in range(0, len(texts), 1000))
    require_same_ids(
        {
            "--jsonl": digest(json.loads(line)["ids"] for line in b"".join(chunks).splitlines()),
            "a server": digest(each.buffer for batch in batches for each in batch),
        }
    )
    return sum(len(text.encode()) for text in texts) / (ended - started) / 1e6


def _fit_seconds(client: Client, judge: Client, rounds: int) -> dict[tuple[str, float | None], float]:
    """Only `judge` sees a chat before it is timed."""
    fresh, seconds = Fresh(), defaultdict(list)
    client.encode_chat([{"role": "user", "content": "Hi"}])
    for share in (None, *_SHARES) * rounds:
        texts = fresh.take(_MESSAGE_BYTES, _MESSAGES)
        chat = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        limit = int(share * len(judge.encode_chat(chat))) if share else None
        for state in _STATES:
            started = time.perf_counter()
            result = client.encode_chat(chat, fit_tokens=limit)
            seconds[state, share].append(time.perf_counter() - started)
        expected = judge.encode_chat(chat[result.dropped_messages :])
        require_same_ids({"fitted": digest([result.buffer]), "shortened": digest([expected.buffer])})
    return {key: median(values) for key, values in seconds.items()}

"""Steady mixed traffic through both clients, in the background, with every reply checked."""

import asyncio
import inspect
import random
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Self

from harness.server import wait_until
from loadtest.cases import Cases
from loadtest.faults.trial import Trial
from tokend_client import AsyncClient, Client

# Never completed, but often begun, so that streams break while they hold text back.
STOP = " the\0"
_STREAMS_IN_A_STEP = 4


class Traffic:
    """Closed-loop callers of six kinds: unary, coalesced and decode streams, blocking and asyncio."""

    def __init__(self, address: str, cases: Cases, pause: float = 0) -> None:
        """A `pause` after each call leaves CPU over, for servers that have to start meanwhile."""
        self._address, self._pause = address, pause
        self._texts = [*cases.texts(64, 48), *cases.texts(16, 1000), *cases.texts_of_size(2, 100_000)]
        self._chats = [turn for turns in cases.conversations(4, 400, 6, 100) for turn in turns]
        self._streams = cases.streams(16, 32)
        self._decodes = [(ids := cases.encode(case.text), cases.decode(ids)) for case in self._texts[:16]]
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._finished: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._wrong = 0
        self._longest = 0.0
        # In seconds, for one call or one step of a stream.
        self.longest_wait = 0.0

    def __enter__(self) -> Self:
        self._clients = Client(self._address, coalesce=False), Client(self._address)
        # A blocking caller never suspends, so each has a thread. The asyncio callers share one.
        work = [*self._callers("blocking", *self._clients), self._call_from_asyncio()]
        self._threads = [threading.Thread(target=asyncio.run, args=[each], daemon=True) for each in work]
        for thread in self._threads:
            thread.start()
        try:
            self.advance(1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        for client in self._clients:
            client.close()

    def advance(self, calls: int = 2) -> None:
        """Waits until every kind of caller has finished this many more calls."""
        before = self._finished.copy()
        kinds = [f"{client} {kind}" for client in ("blocking", "asyncio") for kind in _CALLERS]
        wait_until(lambda: all(self._finished[kind] >= before[kind] + calls for kind in kinds), 90)

    def report(self, trial: Trial) -> None:
        trial.count("Calls and whole streams checked", self._finished.total(), least=1)
        trial.count("Wrong replies", self._wrong, most=0)
        reasons = "".join(f" ({reason})" for reason, _ in self._failures.most_common(3))
        trial.count(f"Failed calls{reasons}", self._failures.total(), most=0)
        trial.note("Longest call or stream", self._longest * 1000, "ms")

    async def _call_from_asyncio(self) -> None:
        async with AsyncClient(self._address, coalesce=False) as unary, AsyncClient(self._address) as shared:
            await asyncio.gather(*self._callers("asyncio", unary, shared))

    def _callers(self, name: str, unary: Any, shared: Any) -> list[Any]:
        return [
            self._repeat(f"{name} {kind}", call, unary if kind == "unary" else shared, number)
            for kind, (call, count) in _CALLERS.items()
            for number in range(count)
        ]

    async def _repeat(self, kind: str, call: "_Call", client: Any, number: int) -> None:
        rng = random.Random(f"{kind} {number}")
        while not self._stopping.is_set():
            started, right, failure = time.monotonic(), True, None
            try:
                right = await call(self, client, rng)
            except Exception as error:
                failure = f"{kind}: {error!r:.200}"
                await asyncio.sleep(0.01)
            with self._lock:
                self._finished[kind] += 1
                self._wrong += not right
                self._failures.update([failure] if failure else [])
                self._longest = max(self._longest, time.monotonic() - started)
            if call is not Traffic._decode_streams:
                self._record_wait(started)
            if self._pause:
                await asyncio.sleep(self._pause * rng.random())

    def _record_wait(self, since: float) -> None:
        with self._lock:
            self.longest_wait = max(self.longest_wait, time.monotonic() - since)

    async def _encode(self, client: Any, rng: random.Random) -> bool:
        if rng.random() < 0.2:
            chat = rng.choice(self._chats)
            return chat.matches(await result_of(client.encode_chat(chat.messages)))
        case = rng.choice(self._texts)
        return case.matches(await result_of(client.encode(case.text)))

    async def _any_unary(self, client: Any, rng: random.Random) -> bool:
        if (draw := rng.random()) < 0.2:
            ids, text = rng.choice(self._decodes)
            return bool(await result_of(client.decode(ids)) == text)
        if draw < 0.4:
            batch = rng.sample(self._texts, 8)
            replies = await result_of(client.encode_batch([case.text for case in batch]))
            return all(case.matches(reply) for case, reply in zip(batch, replies, strict=True))
        return await self._encode(client, rng)

    async def _decode_streams(self, client: Any, rng: random.Random) -> bool:
        cases = rng.sample(self._streams, _STREAMS_IN_A_STEP)
        streams = [await result_of(client.decode_stream(case.prompt, stop=STOP)) for case in cases]
        texts = [""] * len(cases)
        for step in range(max(len(case.generated) for case in cases)):
            live = [index for index, case in enumerate(cases) if step < len(case.generated)]
            ids = [cases[index].generated[step] for index in live]
            started = time.monotonic()
            pieces = await result_of(client.step_streams([streams[index] for index in live], ids))
            self._record_wait(started)
            for index, piece in zip(live, pieces, strict=True):
                texts[index] += piece
        ends = [await result_of(stream.finish()) for stream in streams]
        return all(text + end == case.text for text, end, case in zip(texts, ends, cases, strict=True))


_Call = Callable[[Traffic, Any, random.Random], Awaitable[bool]]
# What each kind of caller does, and how many of them each client has.
_CALLERS: dict[str, tuple[_Call, int]] = {
    "unary": (Traffic._any_unary, 1),
    "coalesced": (Traffic._encode, 3),
    "streams": (Traffic._decode_streams, 2),
}


def part(ids: list[int], index: int, parts: int) -> list[int]:
    return ids[len(ids) * index // parts : len(ids) * (index + 1) // parts]


async def result_of(returned: Any) -> Any:
    return await returned if inspect.isawaitable(returned) else returned

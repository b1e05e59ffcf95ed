"""A locust user that behaves like an LLM frontend."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, ClassVar, TypeVar

import gevent
from gevent.pool import Group
from locust import User, task

from loadtest.swarm.agents import AgentStep
from loadtest.swarm.conversations import Turn
from loadtest.swarm.workload import Workload
from tokend_client import Client, Encoding, TokendError

T = TypeVar("T")

# The generator's own bound, for each user. An arrival beyond it is reported as a failure.
_MAX_WAITING = 1000


class WrongReply(Exception):
    def __init__(self) -> None:
        super().__init__("the reply is not what `tokenizers` gives; check that --source is the server's")


class _Reported(Exception):
    """A call failed, which is on record, and the rest of its work cannot go on."""


class Frontend(User):
    """Closed-loop, it waits for each reply. With `--rate`, its work arrives whether or not replies do."""

    host = "127.0.0.1:50051"
    # Set at the start of a test. The users of a process share one client, as a frontend's requests do.
    workload: ClassVar[Workload]
    tokend: ClassVar[Client]

    def on_start(self) -> None:
        self._options: Any = self.environment.parsed_options
        self._waiting = Group()
        self._turns: dict[str, Iterator[Turn | AgentStep]] = {
            kind: each.turns() for kind, each in self.workload.conversations.items()
        }
        self._due = monotonic()

    def on_stop(self) -> None:
        # The calls still waiting are the slowest, and leaving them out would flatter the percentiles.
        self._waiting.join()

    @task
    def arrive(self) -> None:
        [kind] = random.choices(list(self.workload.weights), list(self.workload.weights.values()))
        if not self._options.rate:
            self._work(kind, monotonic())
            return
        self._due += random.expovariate(self._options.rate)
        gevent.sleep(max(0, self._due - monotonic()))
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.spawn(self._work, kind, self._due)
        else:
            self._record(kind, self._due, RuntimeError(f"not sent, as {_MAX_WAITING} calls were waiting"))

    def _work(self, kind: str, due: float) -> None:
        try:
            if kind == "stream":
                self._stream(due)
            elif kind in self._turns:
                turn = next(self._turns[kind])
                self._call(kind, due, lambda: turn.send(self.tokend), turn.matches)
            else:
                case = next(self.workload.short if kind == "short" else self.workload.long)
                self._call(kind, due, lambda: self.tokend.encode(case.text), case.matches)
        except _Reported:
            pass
        except Exception as error:  # In a greenlet of its own, locust would never hear of it.
            self.environment.events.user_error.fire(
                user_instance=self, exception=error, tb=error.__traceback__
            )

    def _stream(self, due: float) -> None:
        case, text = next(self.workload.streams), ""
        with self._call("stream open", due, lambda: self.tokend.decode_stream(case.prompt)) as stream:
            due = monotonic()
            for token in case.generated:
                # An engine keeps its pace when replies are late, so in the open loop its steps do too.
                due = (due if self._options.rate else monotonic()) + self._options.token_interval_ms / 1000
                gevent.sleep(max(0, due - monotonic()))
                text += self._call("stream step", due, partial(stream.step, token), tokens=1)
            self._call("stream finish", monotonic(), stream.finish, lambda end: text + end == case.text)

    def _call(
        self,
        name: str,
        due: float,
        send: Callable[[], T],
        is_right: Callable[[T], bool] = lambda _: True,
        tokens: int = 0,
    ) -> T:
        try:
            reply = send()
        except TokendError as error:
            self._record(name, due, error)
            raise _Reported from None
        tokens = len(reply) if isinstance(reply, Encoding) else tokens
        self._record(name, due, None if is_right(reply) else WrongReply(), tokens)
        return reply

    def _record(self, name: str, due: float, error: Exception | None, tokens: int = 0) -> None:
        """Locust sums a response's length across processes, so that carries the tokens."""
        milliseconds = max(0, monotonic() - due) * 1000
        self.environment.events.request.fire(
            request_type="grpc",
            name=name,
            response_time=milliseconds,
            response_length=tokens,
            exception=error,
        )

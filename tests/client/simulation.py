"""The real AsyncClient on a simulated network and clock, so that a seed fixes the whole interleaving."""

import asyncio
import contextlib
import itertools
import math
import random
import sys
from collections import Counter, deque

import grpc
import pytest

from tokend_client import AsyncClient, DeadlineExceeded
from tokend_client.proto import wire_pb2 as wire

CANCELLED = object()
# A worker dies when it reads a request that has these bytes. They are a whole number of ids.
FATAL = b"kill"


def rpc_error(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class Stream:
    """A `grpc.aio` call. Messages wait on both sides until the simulation moves them."""

    def __init__(self, server, rng, worker):
        self._rng, self.worker = rng, worker
        self.server, self.requests, self.replies = server, deque(), deque()
        self.is_open, self.is_silent = True, False
        self._arrived, self._connected = asyncio.Queue(), asyncio.Event()

    async def wait_for_connection(self):
        await self._connected.wait()

    async def write(self, data):
        await self._connected.wait()
        self.requests.append(data)
        await asyncio.sleep(0)

    async def done_writing(self):
        pass

    async def read(self):
        arrived = await self._arrived.get()
        for _ in range(self._rng.randrange(4)):  # gRPC takes a few turns of the loop to hand it over.
            await asyncio.sleep(0)
        if isinstance(arrived, BaseException):
            raise arrived
        return arrived

    def cancel(self):
        self.deliver()  # Too late to stop what is on its way.
        self.end(asyncio.CancelledError())

    def end(self, error):
        """Replies that have already arrived are still read."""
        if self.is_open:
            self.is_open = False
            self._arrived.put_nowait(error)
            if isinstance(error, grpc.RpcError):  # Cancelling wakes nobody who waits for the connection.
                self._connected.set()
            self.server.close()

    async def serve(self):
        if self.is_open and not self.is_silent:
            self._connected.set()
            try:
                self.replies += await self.server.serve(self.requests)
            except grpc.RpcError as error:
                self.end(error)

    def deliver(self):
        if self.is_open and self.replies and not self.is_silent:
            self._arrived.put_nowait(self.replies.popleft())


class UnaryCall:
    """It waits until the simulation has its worker read it."""

    def __init__(self, method, request, worker):
        self.method, self.request, self.worker = method, request, worker
        self.status = asyncio.get_running_loop().create_future()
        self.reply = None

    async def code(self):
        return await self.status

    async def details(self):
        return "Socket closed"

    def cancel(self):
        self.status.cancel()

    def __await__(self):
        return asyncio.sleep(0, self.reply).__await__()


class Channel:
    """It stays with one worker, and that worker's replacements."""

    def __init__(self, simulation, worker):
        self._simulation, self._worker, self._streams = simulation, worker, []

    def stream_stream(self, _method):
        def start(metadata):
            self._streams.append(stream := Stream(simulation.new_server(), simulation.rng, self._worker))
            simulation.streams.append(stream)
            return stream

        simulation = self._simulation
        return start

    def unary_unary(self, method):
        def start(request, timeout, **_):
            call = UnaryCall(method.rpartition("/")[2], request, self._worker)
            self._simulation.unary_calls.append(call)
            if timeout is not None:
                call.status.get_loop().call_later(timeout, end, call, grpc.StatusCode.DEADLINE_EXCEEDED)
            return call

        return start

    async def close(self):
        for stream in self._streams:
            stream.cancel()


def end(call, code):
    if not call.status.done():
        call.status.set_result(code)


class Simulation:
    """`faults` are "break", which ends a stream, and "silence". `deaths` lists the workers that died."""

    def __init__(self, seed, new_server, answer_unary, faults=(), workers=1):
        self.rng, self.now, self.streams, self.seen = random.Random(seed), 0.0, [], Counter()
        self.new_server, self._answer_unary, self._faults = new_server, answer_unary, faults
        self.workers, self.unary_calls, self.deaths = workers, [], []
        self._deadlines, self._cancellable = {}, []

    def run(self, main):
        """With no faults the client gets no retries, since no caller may use up another's."""

        async def with_client():
            retries = 1000 if self._faults else 12 if self.workers > 1 else 0
            async with AsyncClient(connections=self.workers, timeout=None, retries=retries) as client:
                await main(client)

        with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
            runner.get_loop().time = lambda: self.now
            turns = itertools.cycle(range(self.workers))
            patch.setattr(grpc.aio, "insecure_channel", lambda *_: Channel(self, next(turns)))
            patch.setattr(random, "uniform", self.rng.uniform)
            for name, module in list(sys.modules.items()):
                if name.startswith("tokend_client."):
                    for attribute, value in (("monotonic", lambda: self.now), ("_SETTLE_SECONDS", 0)):
                        patch.setattr(module, attribute, value, raising=False)
            runner.run(with_client())

    async def call(self, method, *arguments, timeouts=(None,), can_cancel=False, **options):
        """Calls again after each deadline that passes. Gives the result, or CANCELLED."""
        task = asyncio.current_task()
        while True:
            timeout = self.rng.choice(timeouts)
            self._deadlines[task] = self.now + (timeout or math.inf)
            self._cancellable += [task] * can_cancel
            try:
                return await method(*arguments, timeout=timeout, **options)
            except asyncio.CancelledError:
                if task in self._cancellable or not can_cancel:
                    raise
                self.seen["cancelled"] += 1
                return CANCELLED
            except (DeadlineExceeded, ConnectionError):
                assert timeout, "a caller with no deadline failed"
                self.seen["timed out"] += 1
            finally:
                del self._deadlines[task]
                with contextlib.suppress(ValueError):
                    self._cancellable.remove(task)

    async def interleave(self, *callers):
        tasks = [asyncio.create_task(caller) for caller in callers]
        try:
            for _ in range(50_000):
                await self._act()
                if all(done := [task.done() for task in tasks]):
                    return [task.result() for task in tasks]
                for task in [task for task, is_done in zip(tasks, done, strict=True) if is_done]:
                    task.result()
            raise AssertionError("a call hangs")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _act(self):
        rng, live = self.rng, [stream for stream in self.streams if stream.is_open]
        stream = rng.choice(live) if live else None
        calls = self.unary_calls = [call for call in self.unary_calls if not call.status.done()]
        action = rng.choices(["turn", "serve", "deliver", "tick", "cancel", "fault"], [40, 20, 20, 8, 3, 1])[
            0
        ]
        if action == "turn":
            await asyncio.sleep(0)
        elif action == "tick":
            is_idle = not calls and (not stream or stream.is_silent) and self.workers == 1
            await self._tick(0.3 if is_idle else rng.uniform(0, 0.004))
        elif action == "cancel" and self._cancellable:
            self._cancellable.pop(rng.randrange(len(self._cancellable))).cancel()
        elif action == "serve" and calls and (not stream or rng.random() < 0.5):
            self._answer(rng.choice(calls))
        elif action == "serve" and stream and stream.requests and FATAL in stream.requests[0]:
            self._kill(stream.worker)
        elif action == "serve" and stream:
            await stream.serve()
        elif action == "deliver" and stream:
            stream.deliver()
        elif action == "fault" and stream and self._faults:
            self.seen[fault := rng.choice(self._faults)] += 1
            if fault == "silence":
                stream.is_silent = True
            else:
                # Both a worker that dies and one that drains; a call is given up after three deaths.
                is_death = self.seen[fault] <= 2
                stream.end(rpc_error(grpc.StatusCode.UNAVAILABLE, "Socket closed" if is_death else "GOAWAY"))

    def _answer(self, call):
        if FATAL in call.request:
            self._kill(call.worker)
            return
        if call.method == "GetInfo":
            call.reply = wire.GetInfoResponse(worker=call.worker).SerializeToString()
        else:
            call.reply = self._answer_unary(call.method, call.request)
        end(call, grpc.StatusCode.OK)

    def _kill(self, worker):
        self.deaths.append(worker)
        for call in self.unary_calls:
            if call.worker == worker:
                end(call, grpc.StatusCode.UNAVAILABLE)
        for stream in self.streams:
            if stream.worker == worker:
                stream.end(rpc_error(grpc.StatusCode.UNAVAILABLE, "Socket closed"))

    async def _tick(self, seconds):
        now = self.now = self.now + seconds
        if self.rng.random() < 0.2:
            for _ in range(12):
                await asyncio.sleep(0)
            assert min(self._deadlines.values(), default=math.inf) > now - 0.005, "a call is overdue"

"""Programs that misuse a client, each run in a process of its own: `programs.py NAME ADDRESS`."""

import sys


def gevent_without_init(address):
    from gevent import monkey

    monkey.patch_all()
    import gevent

    from tokend_client import Client, TokendError

    with Client(address) as client:
        calls = gevent.joinall([gevent.spawn(client.count, "Hello") for _ in range(4)], raise_error=True)
        assert len({call.value for call in calls}) == 1
        try:
            client.decode_stream()
        except TokendError as error:
            print(error)


def gevent_with_init(address):
    from gevent import monkey

    from tokend_client import Client

    monkey.patch_all()
    from grpc.experimental.gevent import init_gevent

    init_gevent()
    with Client(address) as client, client.decode_stream() as stream:
        print(stream.step(client.encode("Hello")))


def fork(address):
    import asyncio
    import os

    from tokend_client import AsyncClient, Client, TokendError

    async def count_with_asyncio():
        async with AsyncClient(address) as fresh:
            return await fresh.count("")

    def attempt(name, call):
        try:
            print(f"{name}: {call()}", flush=True)
        except TokendError as error:
            print(f"{name}: {error}", flush=True)

    used, unused, used_with_asyncio = Client(address), Client(address), AsyncClient(address)
    stream, ids = used.decode_stream(), used.encode("Hello")
    loop = asyncio.new_event_loop()
    loop.run_until_complete(used_with_asyncio.count(""))
    if (child := os.fork()) == 0:
        attempt("call", lambda: used.count(""))
        attempt("step", lambda: stream.step(ids))
        attempt("asyncio", lambda: asyncio.run(count_with_asyncio()))
        attempt("unused", lambda: unused.count(""))
        used.close()
        unused.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    attempt("parent", lambda: stream.step(ids))
    used.close()
    loop.run_until_complete(used_with_asyncio.close())


def data_loader(address):
    """Each epoch forks children that use the parent's tokenizer, as PyTorch's DataLoader does."""
    import multiprocessing

    from tokend_client.hf import RemoteTokenizer

    tokenizer = RemoteTokenizer(address)
    expected = tokenizer.encode("Hello")

    def check():
        for _ in range(20):
            assert tokenizer.encode("Hello") == expected

    for _ in range(5):
        children = [multiprocessing.get_context("fork").Process(target=check) for _ in range(2)]
        for child in children:
            child.start()
        check()
        for child in children:
            child.join(20)
            child.kill()
            print(child.exitcode)


def fork_under_calls(address):
    """gRPC says on stderr when a fork finds a thread inside it. The child may then abort."""
    import os
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from tokend_client import Client

    def keep_calling():
        while not done.wait(0.001):
            assert client.count("") == 1

    done = threading.Event()
    with Client(address) as client, ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_calling) for _ in range(3)]
        for _ in range(6):
            done.wait(0.02)
            if (child := os.fork()) == 0:
                try:
                    print(client.count(""), flush=True)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        done.set()
        for caller in callers:
            caller.result()


def interrupt(address):
    """Ctrl-C at each function that this thread enters while a stream opens, gRPC's own among them."""
    import gc
    import itertools

    from tokend_client import Client

    def interrupt_at(target):
        entered = itertools.count()

        def trace(frame, *_):
            # Python drops what a finalizer or a weak reference's callback raises.
            if frame.f_code.co_name not in ("__del__", "_drop", "_remove") and next(entered) == target:
                raise KeyboardInterrupt

        return trace

    gc.disable()  # Or the interrupt could land inside the finalizer of an earlier channel.
    for target in itertools.count():
        with Client(address, connections=1, timeout=20) as client:
            ids = client.encode("Hello")
            sys.settrace(interrupt_at(target))
            try:
                client.decode_stream()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert client.decode_stream().step(ids) == "Hello"
    print(target)


def close_under_calls(address):
    import asyncio
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from tokend_client import AsyncClient, Client

    calls = [lambda c: c.count("a"), lambda c: c.decode([5]), lambda c: c.decode_stream([5])] * 2
    errors = []

    def repeat(call, client, started):
        while True:
            call(client)
            started.set()

    async def repeat_awaited(call, client, started):
        while True:
            await call(client)
            started.set()

    async def with_asyncio():
        client, started = AsyncClient(address), asyncio.Event()
        tasks = [asyncio.create_task(repeat_awaited(call, client, started)) for call in calls]
        await started.wait()
        await client.close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    for _ in range(10):
        client, started = Client(address), threading.Event()
        with ThreadPoolExecutor(len(calls)) as threads:
            futures = [threads.submit(repeat, call, client, started) for call in calls]
            started.wait()
            client.close()
        errors += [future.exception() for future in futures] + asyncio.run(with_asyncio())
    print(*{repr(error) for error in errors})


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])

"""An asyncio frontend that streams tokens to its users while long prompts arrive."""

import asyncio
import contextlib
import importlib
import json
import os
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from loadtest.bench.programs.in_process import load
from loadtest.bench.texts import digest
from tokend_client import AsyncClient

Encode = Callable[[str], Awaitable[list[int]]]


@contextlib.asynccontextmanager
async def _tokenizer(mode: str, job: dict[str, Any]) -> AsyncIterator[Encode]:
    if mode == "tokend":
        async with AsyncClient(job["address"]) as client:

            async def remote(text: str) -> list[int]:
                return (await client.encode(text)).ids

            yield remote
    elif mode == "threads":
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(
            f"{job['folder']}/tokenizer.json"
        )
        # The batch call, since it is the one that releases the GIL.
        yield lambda text: asyncio.to_thread(lambda: tokenizer.encode_batch([text])[0].ids)
    else:
        library = load(mode, job["folder"])

        async def inline(text: str) -> list[int]:
            return list(library.ids_of(library.encode(text)))

        yield inline


async def _run(job: dict[str, Any]) -> dict[str, Any]:
    loop, rng, sink = asyncio.get_running_loop(), random.Random(0), os.open(os.devnull, os.O_WRONLY)
    lags: list[float] = []
    waits: list[float] = []

    async def stream_to_a_user(due: float) -> None:
        while True:
            await asyncio.sleep(due - loop.time())
            lags.append(loop.time() - due)
            os.write(
                sink, f"data: {json.dumps({'choices': [{'delta': {'content': ' token'}}]})}\n\n".encode()
            )
            due += job["token_seconds"]

    async def take_a_prompt(text: str, due: float) -> str:
        await asyncio.sleep(due - loop.time())
        ids = await encode(text)
        waits.append(loop.time() - due)
        await finished.wait()
        return digest([ids])

    async with _tokenizer(job["mode"], job) as encode:
        for text in job["warm"]:
            await encode(text)
        finished, due = asyncio.Event(), loop.time() + 0.1
        users = [
            asyncio.create_task(stream_to_a_user(due + rng.uniform(0, job["token_seconds"])))
            for _ in range(job["users"])
        ]
        prompts = [
            asyncio.create_task(take_a_prompt(text, due := due + rng.expovariate(job["prompt_rate"])))
            for text in job["texts"]
        ]
        while len(waits) < len(prompts) and not any(prompt.done() for prompt in prompts):
            await asyncio.sleep(0.1)
        for user in users:
            user.cancel()
        finished.set()
        return {"lags": lags, "waits": waits, "digest": "".join(await asyncio.gather(*prompts))}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_run(json.loads(input())))), flush=True)

"""An asyncio frontend: it encodes a chat, and streams out the text of the ids that come back.

Start `tokend serve`, then run: python examples/frontend.py "Hello world"
"""

import argparse
import asyncio
from collections.abc import AsyncIterator

from tokend_client import AsyncClient


async def parrot(client: AsyncClient, question: str) -> AsyncIterator[int]:
    """Stands in for the inference engine, which would take the prompt's ids and generate its own."""
    for token_id in (await client.encode(f"You said: {question}", add_special_tokens=False)).ids:
        await asyncio.sleep(0.02)
        yield token_id


async def answer(address: str, question: str) -> None:
    async with AsyncClient(address) as client:
        prompt = await client.encode_chat([{"role": "user", "content": question}])
        print(f"The prompt has {len(prompt)} ids.")

        async with await client.decode_stream(prompt, stop=["\nUser:"]) as stream:
            async for token_id in parrot(client, question):
                print(await stream.step(token_id), end="", flush=True)
                if stream.stop is not None:
                    break
            print(await stream.finish())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Hello world")
    parser.add_argument("--address", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    asyncio.run(answer(arguments.address, arguments.question))

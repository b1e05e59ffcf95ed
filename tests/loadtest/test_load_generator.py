import asyncio

from loadtest.load_generator import closed_loop, even_gaps, open_loop


async def test_a_closed_loop_keeps_its_callers_busy_and_its_results_in_order():
    in_flight, seen = set(), []

    async def call(number):
        in_flight.add(number)
        seen.append(len(in_flight))
        for _ in range(1 + number * 7 % 5):
            await asyncio.sleep(0)
        in_flight.remove(number)
        return -number

    _, results = await closed_loop(call, range(20), 3)
    assert results == [-number for number in range(20)]
    assert seen == [1, 2] + [3] * 18


async def test_an_open_loop_does_not_wait_for_replies_and_drops_what_is_over_its_bound():
    all_arrived, replies = asyncio.Event(), []

    def inputs():
        yield from range(10)
        all_arrived.set()

    async def call(number):
        await all_arrived.wait()
        return number

    dropped = await open_loop(call, inputs(), even_gaps(1000), lambda _, n: replies.append(n), most_waiting=7)
    assert (sorted(replies), dropped) == (list(range(7)), 3)

"""The rule of every shared bound, under any order of growth, progress, time and release."""

import asyncio
import random
from collections import Counter

import pytest

from tokend.errors import Overloaded
from tokend.scheduling import bound as rule
from tokend.scheduling.bound import STALL_SECONDS, Bound, Holding

LIMIT = 1_000_000


class World:
    """Keeps its own books, and judges each loss by them."""

    def __init__(self, rng):
        self.rng, self.bound, self.now = rng, Bound(LIMIT, "full"), 0.0
        self.owners, self.sizes, self.messages, self.progress_at = {}, {}, set(), {}
        self.asking, self.seen = (None, 0), Counter()

    def totals(self):
        totals = Counter()
        for holding, size in self.sizes.items():
            totals[self.owners[holding]] += size
        return totals

    def counted(self, sizes):
        return sum(
            min(size, LIMIT * 3 // 4) if each in self.messages else size for each, size in sizes.items()
        )

    def new(self, caller):
        def give_way(error):
            assert str(error) == "full"
            asker, more = self.asking
            assert self.counted(self.sizes) + more > LIMIT
            if self.now - self.progress_at.get(holding, self.now) > STALL_SECONDS:
                self.seen["stalled"] += 1
            else:
                totals = self.totals()
                assert totals[caller] == max(totals.values()) and caller != asker
                self.seen["largest"] += 1
            self.forget(holding)
            if self.rng.random() < 0.5:  # Other owners let go later.
                holding.free()

        is_message = self.rng.random() < 0.5
        holding = Holding(self.bound, caller, give_way, is_message)
        self.owners[holding], self.sizes[holding] = caller, 0
        if is_message:
            self.messages.add(holding)
        return holding

    def forget(self, holding):
        del self.sizes[holding]
        self.progress_at.pop(holding, None)

    def reserve(self, holding, more):
        caller = self.owners[holding]
        self.asking = caller, more
        try:
            holding.reserve(more)
        except Overloaded:
            totals = self.totals()
            assert totals[caller] + more >= max(totals.values())
            assert self.counted(self.sizes | {holding: self.sizes[holding] + more}) > LIMIT
            self.seen["refused"] += 1
        else:
            self.sizes[holding] += more
            assert self.counted(self.sizes) <= LIMIT
        self.asking = None, 0


@pytest.mark.parametrize("seed", range(30))
async def test_only_the_largest_or_a_stalled_holder_loses(seed, monkeypatch):
    world = World(rng := random.Random(seed))
    monkeypatch.setattr(rule, "monotonic", lambda: world.now)
    for _ in range(1500):
        action, more = rng.random(), rng.choice([1, 5000, 30_000, 100_000, 400_000, 2 * LIMIT])
        is_new = not world.sizes or rng.random() < 0.3
        holding = world.new(rng.randrange(6)) if is_new else rng.choice(list(world.sizes))
        if action < 0.45:
            world.reserve(holding, more)
        elif action < 0.5:
            world.sizes[holding] += more
            holding.resize(holding.size + more)
        elif action < 0.65 and holding.size >= 5000:
            holding.transfer(holding.size)
            world.progress_at[holding] = world.now
        elif action < 0.7:
            holding.end_transfer()
            world.progress_at.pop(holding, None)
        elif action < 0.8:
            world.forget(holding)
            holding.free()
        else:
            world.now += rng.choice([0, 0.1, 1])
            await asyncio.sleep(0)
            assert world.counted(world.sizes) <= LIMIT * 5 / 4
        assert world.bound.held == sum(world.sizes.values())
    assert len(world.seen) == 3
    for holding in world.sizes:
        holding.free()
    assert world.bound.held == 0 and not any(map(world.bound.held_by, range(6)))


async def test_a_trickle_is_no_progress(monkeypatch):
    now, lost, bound = 0.0, [], Bound(LIMIT, "full")
    monkeypatch.setattr(rule, "monotonic", lambda: now)
    steady, trickling = (Holding(bound, name, lambda _, name=name: lost.append(name)) for name in "st")
    steady.reserve(LIMIT // 4)
    trickling.reserve(LIMIT // 4)
    for now in range(5):  # noqa: B007
        steady.transfer(LIMIT // 16)
        trickling.transfer(100)
    Holding(bound, "largest", lost.append).reserve(LIMIT * 3 // 4)
    assert lost == ["t"]

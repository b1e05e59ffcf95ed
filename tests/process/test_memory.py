"""Budgets within a container's or the machine's memory. The fault suite tries them under a real cgroup."""

import random
from dataclasses import asdict

import psutil
import pytest

from tests.tokenizer_files import model
from tokend.process.host import free_memory, memory_limit
from tokend.process.memory import fit_budgets
from tokend.scheduling.limits import MIB, Limits, Tuning

DEFAULTS = asdict(Limits()) | asdict(Tuning())
MEMINFO = "MemTotal: 4096 kB\nMemAvailable: 1024 kB"


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "1000000"}, 1_000_000),
        (
            "4:memory:/x",
            {"memory/x/memory.limit_in_bytes": "5000", "memory/memory.limit_in_bytes": "9000"},
            5000,
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 2 * MIB),
        ("3:cpu:/", {"cpu/memory.max": "1000"}, 2 * MIB),
        ("0::/my pod/a:b", {"my pod/a:b/memory.max": "3000000"}, 3_000_000),
    ],
)
def test_the_limit_is_the_cgroups_or_else_half_the_machines(tmp_path, membership, files, limit):
    for name, content in (files | {"membership": membership, "meminfo": MEMINFO}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    paths = tmp_path, tmp_path / "membership", tmp_path / "meminfo"
    assert (memory_limit(*paths), free_memory(*paths)) == (limit, min(limit, MIB))


def test_a_server_with_no_flags_bounds_its_working_memory(client):
    assert 0 < client.info().limits["max-working-bytes"] < psutil.virtual_memory().total


def test_budgets_fit_the_limit_or_there_is_a_warning(caplog):
    rng, warned = random.Random(0), set()
    for _ in range(300):
        caplog.clear()
        limit, workers, loaded = rng.randrange(256, 16384) * MIB, rng.randrange(1, 33), 150 * MIB
        budgets = fit_budgets(limit, loaded, [model("demo")], workers, DEFAULTS, set())
        each = budgets["max_inflight_bytes"] + budgets["chat_cache_bytes"] + model("demo").backend.cache_bytes
        warned.add(is_warned := "too low" in caplog.text)
        assert is_warned or loaded + workers * each + budgets["max_working_bytes"] < limit
        assert all(budgets[name] <= DEFAULTS[name] for name in budgets if DEFAULTS[name])
    assert warned == {False, True}


def test_a_flag_that_was_given_stands():
    flags, given = DEFAULTS | {"max_inflight_bytes": 512 * MIB}, {"max_inflight_bytes", "max_working_bytes"}
    budgets = fit_budgets(2048 * MIB, 150 * MIB, [model("demo")], 2, flags, given)
    assert (budgets["max_inflight_bytes"], budgets["max_working_bytes"]) == (512 * MIB, 0)

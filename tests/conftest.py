import os

import pytest
from hypothesis import HealthCheck, settings

from tests.serving import Server
from tokend.process.host import available_cpus

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests start hundreds of Pythons, and each would compile the whole source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the CPUs, since a test often waits for a server's timer."""
    return min(round(available_cpus()) + 1, 8)


@pytest.fixture(scope="session")
def demo_server():
    """Shared, so a test may read its metrics only as differences, and must leave it running."""
    with Server() as server:
        yield server


@pytest.fixture
def client(demo_server):
    with demo_server.client() as client:
        yield client

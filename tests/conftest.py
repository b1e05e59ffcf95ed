import pytest
from hypothesis import HealthCheck, settings

from tests.serving import Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def demo_server():
    """Shared, so a test may read its metrics only as differences, and must leave it running."""
    with Server() as server:
        yield server


@pytest.fixture
def client(demo_server):
    with demo_server.client() as client:
        yield client

"""Load tests for a running tokend. `python -m loadtest.run --help` lists the flags."""

import locust  # noqa: F401  First, since it patches the standard library for gevent.
from grpc.experimental import gevent as grpc_gevent

# Without this, a call blocks every greenlet, and the users take turns instead of running together.
grpc_gevent.init_gevent()

from loadtest.swarm import hooks  # noqa: E402
from loadtest.swarm.user import Frontend  # noqa: E402, F401

hooks.install()

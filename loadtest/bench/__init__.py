"""`make bench`: tokend beside its peers, written up as docs/performance.md."""

import os

# Before gRPC loads. Otherwise it comments on every process that the benchmark starts.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

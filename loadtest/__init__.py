"""Benchmarks, load tests and the fault suite. Everything here talks to loopback only."""

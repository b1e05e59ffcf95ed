"""`make bench`: tokend beside its peers, written up as docs/performance.md."""

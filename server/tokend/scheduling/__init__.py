"""What every front end shares: limits, admission, batching and metrics."""

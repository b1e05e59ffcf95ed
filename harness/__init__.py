"""Real servers and real text, for the tests and the load tests alike."""

"""A request in, the ids that the engine would use out."""

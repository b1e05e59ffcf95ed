"""Refusals of a request that the engine would serve. An upstream gets it; with none, it is a 400."""

from tokend.errors import BadField, InvalidInput, Unimplemented


class NeedsEngine(InvalidInput, Unimplemented):
    pass


class FieldNeedsEngine(BadField, NeedsEngine):
    pass

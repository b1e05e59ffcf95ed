"""The rest of a render reply: what an engine needs, besides the ids, to run the request."""

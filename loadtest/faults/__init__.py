"""The fault suite: faults are injected into real servers, and every reply is checked.

`scenarios` lists what there is to run. Each scenario takes a `Trial`, and records its figures there.
"""

"""The fault suite: real servers are hurt in known ways, and every reply is checked.

`scenarios` lists what there is to run. Each scenario takes a `Trial`, and records its figures there.
"""

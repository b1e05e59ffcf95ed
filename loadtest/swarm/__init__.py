"""The parts of locustfile.py.

`flags` has its options, `workload` prepares requests and their answers, `user` sends them, and `hooks` gives
the verdict. The last two import locust, which patches the standard library, so nothing else imports them.
"""

"""The parts of locustfile.py. Importing locust patches the standard library, so nothing else imports these.

`workload` prepares requests and their answers, `user` sends them, and `hooks` has the flags and the verdict.
"""

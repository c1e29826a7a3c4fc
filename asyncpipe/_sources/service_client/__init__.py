"""The client of a service: the source behind `read_remote`.

Read `stage` first. It reads messages from a `connection`, and keeps the server's resume tokens in a `resume_log`, so
that it can ask for the same elements again. `service/resume_tokens.py` explains those tokens.
"""

"""Random pipelines of every source, operator and executor, read by a consumer who does everything to upset them.

`python -m tests.chaos FIRST LAST` tries the seeds from FIRST to before LAST, prints those that fail, and goes on.
"""

"""Runs a pass for a user: the driver task that reads the pipeline, and the iterators that hand its elements out."""

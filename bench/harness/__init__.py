"""Runs the cases of a workload in turns, stores their figures and reports on them."""

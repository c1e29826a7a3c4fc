"""The parts of autotune.py."""

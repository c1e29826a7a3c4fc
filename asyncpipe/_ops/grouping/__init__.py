"""Operators that hold elements in open groups until each is complete. Read `base` and `grouper` first."""

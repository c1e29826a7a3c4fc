"""Operators that hold elements in open groups until each is complete. Read `base` first, and then `by_size`."""

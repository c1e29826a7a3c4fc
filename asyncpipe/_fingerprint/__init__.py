"""Digests of values and functions, by which a file cache knows whether its upstream has changed."""

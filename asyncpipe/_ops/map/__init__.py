"""`map` and `random_map`."""

"""`interleave`, `parallel_interleave` and `flat_map`."""

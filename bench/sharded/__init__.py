"""The parts of `bench/shards.py`: its data, its server, the feeds that it compares, and its chart."""

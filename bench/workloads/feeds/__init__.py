"""The feeds that people train from, a module for each. `data` writes their files, and `passes` measures them."""

"""The client of a service: the source behind `read_remote`."""

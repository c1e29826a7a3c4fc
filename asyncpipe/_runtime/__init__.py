"""One pass over a dataset: its driver, its iterators and its checkpoints."""

"""One module for each workload (see `harness.spec.Workload`), and what they share."""

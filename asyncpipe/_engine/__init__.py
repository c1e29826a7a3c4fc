"""The stage protocol, and all that is added to a stage from outside: counting, fairness, replay and closing."""

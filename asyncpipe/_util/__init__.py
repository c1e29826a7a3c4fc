"""Small tools that any part of the package may use. None of them knows about pipelines."""

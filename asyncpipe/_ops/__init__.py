"""One operator, or one close family, per file."""

"""Seeing inside a pass: `explain()` as text and HTML, and the trace."""

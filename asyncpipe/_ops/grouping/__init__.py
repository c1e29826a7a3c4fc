"""Operators that hold elements in open groups until each is complete. They share one stage."""

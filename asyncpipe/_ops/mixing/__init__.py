"""Mixtures: operators that take each element from one of several datasets. Read `base` first."""

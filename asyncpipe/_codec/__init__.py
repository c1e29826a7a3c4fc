"""Stored formats: the codec, states and the files of a cache."""

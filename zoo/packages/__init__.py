"""Stored models: the format, names, and loading."""

"""Requests and labelled rows: reading, checking and splitting them. Nothing here imports torch."""

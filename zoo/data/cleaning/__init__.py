"""Removing training rows that repeat the text or the images of an evaluation set."""

"""Spreadsheets and other tables: reading them as labelled rows, and writing answers beside their columns."""

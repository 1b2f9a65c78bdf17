"""Formatting of values and tables as plain text."""

"""Parsers for numbers, dates, times and labels that are written as text."""

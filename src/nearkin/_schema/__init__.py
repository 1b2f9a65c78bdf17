"""Column types, their inference from a table, and the encoding of a table as a float matrix."""

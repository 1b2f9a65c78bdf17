"""In-memory tables: a common interface to arrays and frames, and the parsing of their text cells."""

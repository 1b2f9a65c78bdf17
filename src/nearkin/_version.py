"""The release number, which the lower layers import without importing the package root."""

__version__ = "0.2.0"

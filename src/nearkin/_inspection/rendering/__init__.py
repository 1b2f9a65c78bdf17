"""Rendering of explanations as text, HTML and Excel workbooks."""

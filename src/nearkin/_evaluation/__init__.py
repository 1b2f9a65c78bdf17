"""Computation of the results and plot data of every report, as JSON-serializable values. `_report` renders them."""

"""Functions that draw plot data from `_evaluation` on matplotlib axes.

Matplotlib is imported only inside functions, so that a report that is printed as text does not import it.
"""

"""The fitted model, its validation and its uncertainty.

A prediction runs: table -> nearest rows -> weights -> sum(weight * (target + adjustment)).
"""

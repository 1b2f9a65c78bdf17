"""Generators, by name, of matrices that are hard to search. Each takes a random generator and a shape."""

import numpy as np


def make_rows_with_outliers(rng, shape):
    values = rng.normal(size=shape)
    values[rng.integers(shape[0], size=2)] *= 1e12
    return values


DATA_GENERATORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "float32": lambda rng, shape: rng.random(shape, np.float32),
    "grid": lambda rng, shape: rng.integers(4, size=shape),
    "duplicates": lambda rng, shape: rng.normal(size=(9, shape[1]))[rng.integers(9, size=shape[0])],
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape), axis=0),
    "constant columns": lambda rng, shape: rng.normal(size=shape) * (np.arange(shape[1]) % 3 == 1) + 7,
    "mostly zero": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.03),
    "huge": lambda rng, shape: rng.uniform(-1, 1, shape) * 1e300,
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-290,
    "uneven columns": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-9, 9, shape[1]),
    "offset": lambda rng, shape: rng.normal(size=shape) + 1.8e9,
    "far clusters": lambda rng, shape: rng.normal(size=shape) + 1e9 * rng.integers(3, size=(shape[0], 1)),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "every scale": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.uniform(-60, 60, (shape[0], 1)),
    "outlier": make_rows_with_outliers,
}

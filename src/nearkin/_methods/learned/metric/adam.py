"""The Adam optimiser, with a Gaussian prior on each parameter, centred on its initial value."""

from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._serialization import FloatArray

BETA_1, BETA_2 = 0.8, 0.98  # decay rates of the first and second moments

ParameterDict = dict[str, FloatArray]


class Adam(NamedTuple):
    """The state of Adam over a dict of named arrays, as flat arrays of equal length."""

    values: FloatArray
    gradient: FloatArray
    learning_rates: FloatArray
    prior_precisions: FloatArray
    prior_means: FloatArray
    first_moment: FloatArray
    second_moment: FloatArray
    decays: FloatArray  # (2,): BETA_1 and BETA_2 to the power of the number of the next step

    @classmethod
    def from_parameters(
        cls, parameters: ParameterDict, rates_and_precisions: dict[str, tuple[float, float]], prior_weight: float
    ) -> Self:
        """Return the initial state, and replace the arrays in `parameters` with views of its `values`.

        `rates_and_precisions` maps each name to its learning rate and prior precision. `prior_weight` multiplies all
        the precisions.
        """
        sizes = [array.size for array in parameters.values()]
        values = np.concatenate([array.ravel() for array in parameters.values()])
        parameters |= split_flat_array(values, parameters)
        learning_rates, precisions = np.repeat([rates_and_precisions[name] for name in parameters], sizes, axis=0).T
        gradient, first_moment, second_moment = np.zeros((3, len(values)))
        return cls(
            values=values,
            gradient=gradient,
            learning_rates=learning_rates.copy(),
            prior_precisions=precisions * prior_weight,
            prior_means=values.copy(),
            first_moment=first_moment,
            second_moment=second_moment,
            decays=np.array([BETA_1, BETA_2]),
        )

    def take_step(self, gradients: list[FloatArray]) -> None:
        """Take one step on `gradients`, which are in the order of the parameters, plus the prior's gradient."""
        self.gradient[:] = np.concatenate([array.ravel() for array in gradients])
        update_values(self, slice(None), gradient_scale=1.0, learning_rate_factor=1.0)
        self.decays[:] *= BETA_1, BETA_2


def split_flat_array(flat_array: FloatArray, parameters: ParameterDict) -> ParameterDict:
    """Return consecutive views of `flat_array` with the names and shapes of `parameters`."""
    segments = np.split(flat_array, np.cumsum([array.size for array in parameters.values()]))
    return {
        name: segment.reshape(array.shape) for (name, array), segment in zip(parameters.items(), segments, strict=False)
    }


def update_values(adam: Adam, index: Any, gradient_scale: float, learning_rate_factor: float) -> None:
    """Update the moments and `values` at `index`, a slice or, in a kernel, an integer. `decays` is not advanced."""
    gradient = gradient_scale * adam.gradient[index]
    gradient += adam.prior_precisions[index] * (adam.values[index] - adam.prior_means[index])
    adam.first_moment[index] += (1 - BETA_1) * (gradient - adam.first_moment[index])
    adam.second_moment[index] += (1 - BETA_2) * (gradient * gradient - adam.second_moment[index])
    denominator = np.sqrt(adam.second_moment[index] * (1 / (1 - adam.decays[1]))) + 1e-8
    rate = learning_rate_factor / (1 - adam.decays[0]) * adam.learning_rates[index]
    adam.values[index] -= rate * adam.first_moment[index] / denominator

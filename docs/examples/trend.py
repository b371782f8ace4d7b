"""A Kalman filter with singular process noise, over a weekly series with missing values.

The measurements are Mauna Loa's carbon dioxide (Keeling and Whorf), from statsmodels.
"""

import numpy as np
from statsmodels.datasets import co2

import lrdgauss as lg


def main():
    measurements = co2.load_pandas().data.to_numpy()[:520]
    noise_factor = 0.1 * np.array([0.5, 1])  # One random acceleration changes both level and slope.
    process_noise = lg.MvNormal([0, 0], np.outer(noise_factor, noise_factor), allow_singular=True)
    transition = lg.LinearGaussian([[1, 1], [0, 1]], process_noise)
    sensor = lg.LinearGaussian([[1, 0]], lg.MvNormal([0], [[0.3**2]]))

    state, is_covered = lg.MvNormal([315, 0], np.diag([10, 1])), []
    for y in measurements:
        state = transition.predict(state)
        lower, upper = sensor.predict(state).interval(0.95)
        if not np.isnan(y):
            is_covered.append(lower < y < upper)
        state = sensor.posterior(state, y)  # A missing value leaves the state unchanged.
    print(f"Weeks with a missing value: {np.isnan(measurements).sum()}")
    print(f"Coverage of the 95% forecast intervals: {np.mean(is_covered):.2f}")


if __name__ == "__main__":
    main()

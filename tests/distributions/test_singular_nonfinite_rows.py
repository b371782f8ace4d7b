"""Under `allow_singular`, a non-finite row does not affect the densities of other rows."""

import math

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.structures import Case


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nonfinite_first_row_does_not_change_logpdf_of_other_rows(backend, value):
    case = Case(backend)
    # x = (z, z, z + e) for independent standard normal z and e.
    parameters = np.zeros(3), np.ones((3, 1)), np.array([0.0, 0.0, 1.0])
    gaussian = lg.LRDMvNormal(*map(case.to_backend, parameters), allow_singular=True)

    actual = gaussian.logpdf(case.to_backend(np.array([[0.0, 0.0, value], [1.0, 1.0, 2.0]])))

    # The second row has z = e = 1, and the map from (z, e) to the support scales areas by √2.
    expected = -1 - math.log(2 * math.pi) - math.log(2) / 2
    assert float(actual[1]) == pytest.approx(expected, rel=1e-9)

"""Arrays outside CuPy's current device, on the stand-in or a machine with two GPUs."""

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.structures import STRUCTURES, Case

pytestmark = pytest.mark.only("cupy")


@pytest.mark.parametrize("kind", [*STRUCTURES, "low_rank*"])
def test_results_stay_on_non_current_device(backend, kind):
    cuda = backend.xp.cuda
    case = Case(backend)
    if hasattr(cuda, "runtime") and cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    distribution, reference = case.build_distribution(kind)
    x = case.draw_normal(3, case.dim)
    with cuda.Device(1):
        x_device = backend.array(x)
    for source, device in ((distribution, cuda.Device(1)), (distribution.to("numpy"), 1)):
        moved = source.to("cupy", device=device)
        model = lg.LinearGaussian(
            x_device,
            moved.marginal([0, 1, 2])
            if kind != "low_rank*"
            else moved.components[0].marginal([0, 1, 2]),
        )
        fitted = lg.EM(random_state=0).fit(x_device)
        results = [
            moved.logpdf(x_device),
            moved.mean,
            moved.variance,
            moved.cov(),
            moved.sample(2, rng=0),
            *moved.impute(x_device),
        ]
        results += [moved.condition([0], [1]).variance, model.posterior(moved, [0, 0, 0]).mean]
        results += [moved.to(dtype="float32").mean, fitted.predict(x_device), fitted.mixture_.mean]
        assert {result.device.id for result in results} == {1}
        np.testing.assert_allclose(results[0].get(), reference.logpdf(x), rtol=1e-9)
    assert cuda.Device().id == 0

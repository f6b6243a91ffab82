import numpy as np
import pytest

from support.cluster import fit_glm
from support.reference import FAMILIES, draw_response, fit_reference, simulate_data


def compute_max_error(result, reference):
    return np.max(np.abs(result.coefficients - reference.params) / reference.bse)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"irls_steps": 0}, {"std_errors": False}])
def test_sgd_converges_to_the_optimum(family, options):
    x, y, _ = simulate_data(family, 2000, 6)
    result = fit_glm([x[:, :3], x[:, 3:]], y, family, solver="sgd", **options)
    assert result.converged
    assert compute_max_error(result, fit_reference(x, y, family)) < 0.1
    assert np.isnan(result.std_errors).all() == ("std_errors" in options)


def test_rare_events_sorted_by_label():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30_000, 4))
    y = draw_response(rng, "bernoulli", x @ [1, -0.5, 0.3, 0] - 6.5)
    x, y = x[np.argsort(y)], np.sort(y)
    result = fit_glm([x[:, :2], x[:, 2:]], y, "bernoulli", solver="sgd")
    reference = fit_reference(x, y, "bernoulli")
    assert result.converged
    assert compute_max_error(result, reference) < 0.1
    np.testing.assert_allclose(result.std_errors, reference.bse, rtol=0.01)


@pytest.mark.parametrize("batch_size", [7, 100, 10_000])
def test_every_row_is_used_for_any_batch_size(batch_size):
    x, y, _ = simulate_data("poisson", 101, 2)
    result = fit_glm(
        [x[:, :1], x[:, 1:]], y, "poisson", solver="sgd", irls_steps=0, batch_size=batch_size
    )
    assert compute_max_error(result, fit_reference(x, y, "poisson")) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_a_huge_learning_rate_never_diverges_silently(family):
    x, y, _ = simulate_data(family, 1000)
    options = {"solver": "sgd", "irls_steps": 0, "learning_rate": 1000}
    reference = fit_reference(x, y, family)
    short_fit = fit_glm([x[:, :2], x[:, 2:]], y, family, epochs=2, **options)
    assert not short_fit.converged
    assert short_fit.deviance <= reference.null_deviance * (1 + 1e-5)
    long_fit = fit_glm([x[:, :2], x[:, 2:]], y, family, **options)
    assert long_fit.converged
    assert compute_max_error(long_fit, reference) < 0.5


def test_learning_rate_and_decay_set_the_steps():
    """With one Gaussian batch, each epoch reduces the error by a fraction equal to its rate."""
    x, y, _ = simulate_data("gaussian", 200, 2)
    options = {"irls_steps": 0, "epochs": 2, "learning_rate": 0.5, "decay": 1}
    result = fit_glm([x[:, :1], x[:, 1:]], y, "gaussian", solver="sgd", **options)
    assert not result.converged
    progress_fraction = 1 - (1 - 0.5) * (1 - 0.25)
    np.testing.assert_allclose(
        result.coefficients[1:],
        progress_fraction * fit_reference(x, y, "gaussian").params[1:],
        rtol=1e-4,
    )


def test_stops_early_on_the_holdout():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 60))
    y = draw_response(rng, "bernoulli", 2 * x[:, 0])
    options = {"solver": "sgd", "std_errors": False, "holdout": 0.3, "learning_rate": 0.5}
    early = fit_glm([x[:, :30], x[:, 30:]], y, "bernoulli", early_stop=True, **options)
    late = fit_glm([x[:, :30], x[:, 30:]], y, "bernoulli", **options)
    assert early.stop == "early"
    assert early.holdout.deviance < min(late.holdout.deviance, early.holdout.null_deviance)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("perturbation", [1e-3, 3e-5])
def test_flat_direction_is_unconfirmed_without_a_hessian(family, perturbation):
    rng = np.random.default_rng(2)
    a, noise, other = rng.normal(size=(3, 2000))
    x = np.column_stack([a, other, a + perturbation * noise])
    y = draw_response(rng, family, 0.5 * a + 0.2 * noise)
    result = fit_glm([x[:, :2], x[:, 2]], y, family, solver="sgd", std_errors=False)
    assert compute_max_error(result, fit_reference(x, y, family)) > 3
    assert result.stop == "unconfirmed"

"""The inference steps that both splits use, against statsmodels and NumPy."""

import numpy as np
import pytest
import statsmodels.api as sm

from mpc.backends import uint128
from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.inference.covariance import TermCovariance
from mpc.models.inference.rank import invert_with_ridge, select_aliased_columns
from mpc.models.inference.release import pack_covariance, release_estimates
from mpc.models.inference.separation import check_variance_growth, flag_separated_terms
from mpc.protocols.fixed_point import FRACTION_BITS, SharedFixedPoint, stack
from mpc.protocols.magnitude import decode_floats
from mpc.protocols.solve import invert_spd
from mpc.ring import Z128
from tests.support.cluster import Cluster


def compute_on_shares(protocol, *arrays):
    """Return the reconstructed result of `protocol(session, *shares)` on random shares."""
    secrets = [
        (Z128, uint128.from_float(np.array(array, float), FRACTION_BITS)) for array in arrays
    ]
    return Cluster().compute_on_shares(
        lambda session, *shares: protocol(session, *(SharedFixedPoint(session, x) for x in shares)),
        *secrets,
    )


def test_model_and_sandwich_variances_match_statsmodels():
    rng = np.random.default_rng(1)
    x, to_terms = rng.normal(size=(60, 3)), rng.normal(size=(3, 3))
    reference = sm.OLS(rng.normal(size=60) * x[:, 0], x @ np.linalg.inv(to_terms)).fit()

    def compute_variances(session, to_terms, bread, meat):
        covariance = TermCovariance(to_terms, bread)
        return stack([covariance.compute_variances(), covariance.compute_variances(meat)]).shares

    meat = x.T * reference.resid**2 @ x
    result = compute_on_shares(compute_variances, to_terms, np.linalg.inv(x.T @ x), meat)
    expected = [np.diag(reference.normalized_cov_params), reference.HC0_se**2]
    np.testing.assert_allclose(uint128.to_float(result, FRACTION_BITS), expected, rtol=1e-7)


def test_term_is_separated_if_its_variance_exceeds_either_growth_limit():
    def flag_terms(session, *variances):
        return flag_separated_terms(session, check_variance_growth(*variances))

    variances = [1, 1, 1, 1], [2, 2, 2**21, 2**23], [2.9, 3.1, 2**21, 2**23]
    assert compute_on_shares(flag_terms, *variances).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(("ridges", "expected"), [([0, 2**-10, 1], 2**-10), ([0], None)])
def test_first_ridge_that_makes_the_hessian_invertible_is_selected(ridges, expected):
    def select_ridge(session):
        hessian = SharedFixedPoint.from_public(session, np.ones((2, 2)))
        initial_inverse = SharedFixedPoint.from_public(session, np.ones(2))
        result = invert_with_ridge(
            hessian, ridges, lambda matrix, _: invert_spd(matrix, initial_inverse)
        )
        return result and result.ridge

    assert set(Cluster().run_program(select_ridge).values()) == {expected}


def test_aliased_columns_are_selected_in_the_given_order():
    rng = np.random.default_rng(1)
    a, b, c = rng.normal(size=(3, 400))
    x = np.array([a, b, a + b, c])

    def select_columns(order):
        gram = x @ x.T / 400
        return Cluster().run_program(
            lambda session: select_aliased_columns(
                SharedFixedPoint.from_public(session, gram), order, "x"
            )
        )

    assert select_columns([2, 3, 0, 1])["a"] == [1]
    with pytest.raises(InputError, match="too nearly collinear"):
        select_columns([0, 1, 3])


def test_released_coefficients_are_zero_for_withheld_terms():
    def release_coefficients(session, mantissas, exponents):
        estimates = {Disclosure.COEFFICIENTS: (mantissas, exponents)}
        release_estimates(session, estimates, np.array([False, True, False]))
        zeros = session.zeros(Z128, (3, 2))
        return zeros.with_elements(
            session.analyst_shares.get(Disclosure.COEFFICIENTS, zeros.elements)
        )

    result = compute_on_shares(release_coefficients, [1.5, 2.5, -3], [1, 2, -2])
    np.testing.assert_allclose(decode_floats(result), [3, 0, -0.75], rtol=1e-9)


def test_packed_covariance_is_the_scaled_upper_triangle():
    def pack_matrix(session, *arguments):
        return stack(pack_covariance(*arguments)).shares

    result = compute_on_shares(pack_matrix, [[1, 2], [2, 5]], [1, -3], [2, 3])
    expected = [[4, 12, 45], [2, -2, -6]]
    np.testing.assert_allclose(uint128.to_float(result, FRACTION_BITS), expected, rtol=1e-9)

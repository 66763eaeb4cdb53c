import numpy as np
import pytest
from scipy.special import softmax

from edge_adapt_export.bank import build_bank
from edge_adapt_export.calibration import calibration_error, fit_sharpness


def test_each_class_gets_as_many_clusters_as_it_has_modes():
    rng = np.random.default_rng(0)
    modes = np.concatenate([np.zeros(120, int), rng.integers(1, 4, 120), [4]])
    bank = build_bank(np.eye(64)[modes] + rng.normal(0, 0.03, (241, 64)), np.repeat([0, 1, 2], [120, 120, 1]), 3)
    assert (bank["cluster_size"] > 0).sum(1).tolist() == [1, 3, 1]
    assert all(np.isfinite(value).all() for value in bank.values())
    assert (bank["cluster_temperature"] > 0).all()


def test_variance_width_and_temperature_follow_the_members():
    def fan(angle):
        return [[np.cos(angle), np.sin(angle)], [np.cos(angle), -np.sin(angle)]] * 2

    features = np.concatenate([fan(0.10), np.fliplr(fan(0.12))])
    bank = build_bank(5 * features, np.repeat([0, 1], 4), 2)
    widths = np.sin([0.10, 0.12])
    np.testing.assert_allclose(bank["prototypes"][:, 0], np.eye(2), atol=1e-6)
    assert bank["cluster_width"][:, 0] == pytest.approx(widths)
    assert bank["cluster_variance"][:, 0] == pytest.approx(widths**2)
    assert bank["cluster_temperature"][:, 0] == pytest.approx(0.6 * widths / widths.mean())


def test_calibration_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 6, (4000, 4))
    labels = np.array([rng.choice(4, p=p) for p in softmax(logits / 3, 1)])
    assert fit_sharpness(logits, labels) == pytest.approx(1 / 3, rel=0.1)
    assert calibration_error(np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 0, 1, 0])) == pytest.approx(0.2)

"""The two classic experiments in examples/. Draws differ from the published runs, so rates are compared."""

import numpy as np
from numpy.testing import assert_allclose

from examples import sgd_by_epoch, sgd_by_step

PUBLISHED_LOSSES = np.array(
    [5.01, 1.43, 0.406, 0.116, 0.0330, 0.00944, 0.00272, 0.000811, 0.000264, 0.000108]
)
NOISE_FLOOR = 0.01**2 / 2


def test_the_loss_falls_by_epoch_as_published():
    fit = sgd_by_epoch.train(2000)
    history = fit.history.cpu().numpy()
    assert fit.ok.all() and (np.diff(history) < 0).all()
    low, high = np.percentile(history[:, 1:] / history[:, :-1], [1, 99], axis=0)
    published = PUBLISHED_LOSSES[1:] / PUBLISHED_LOSSES[:-1]
    assert ((low < published) & (published < high)).all()
    assert_allclose(np.median(history[:, 1] / history[:, 0]), 0.97**40, rtol=0.02)  # 20 steps, squared
    assert_allclose(fit.params.cpu(), np.tile([1.7, 4.5, 6], (2000, 1)), atol=0.06)
    assert NOISE_FLOOR < np.median(history[:, -1]) < 5 * NOISE_FLOOR


def test_every_minibatch_has_its_cost():
    fit = sgd_by_step.train(2000)
    history = fit.history.cpu().numpy()
    assert fit.ok.all() and history.shape == (2000, 300)
    assert_allclose(history[:, 0].mean(), (2**2 + 3**2 + 4**2) / 2, rtol=0.03)
    assert_allclose(history[:, 50].mean() / history[:, 0].mean(), 0.97**100, rtol=0.1)
    assert_allclose(history[:, -20:].mean(), NOISE_FLOOR, rtol=0.05)
    assert_allclose(fit.params.cpu(), np.tile([4, 2, -3], (2000, 1)), atol=0.005)

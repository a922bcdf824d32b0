"""The pictures show the numbers of the fit. Each is also rendered, with warnings as errors."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import gpureg
from gpureg import plot

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def ax():
    figure = Figure(dpi=30)
    yield figure.subplots()
    figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_importing_gpureg_leaves_matplotlib_unloaded():
    code = "import sys, gpureg; gpureg.plot.loss; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=gpureg.__path__[0] + "/..")


def test_a_new_figure_without_axes():
    import matplotlib.pyplot as plt

    axes = plot.coefficients(gpureg.fit([0, 1, 2], [1, 3, 5]))
    assert axes.figure is plt.gcf()
    plt.close(axes.figure)


def test_line_through_the_data_skips_gaps(ax):
    x, y = [3, 0, np.nan, 1], [1, 4, 9, 3]
    assert plot.fit(gpureg.fit(x, y), x, y, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 4], [1, 3], [3, 1]])


def test_polynomial_is_a_curve_over_x(ax, rng):
    x = rng.normal(size=20)
    X = gpureg.polynomial_features(x, 3)
    plot.fit(gpureg.fit(X, x**3 - x), X, x**3 - x, ax=ax)
    x.sort()
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [x, x**3 - x], atol=1e-12)


def test_several_features_give_y_against_the_fit(ax):
    X, y, _ = gpureg.make_regressions(9, 30, 2)
    fit = gpureg.fit(X, y)
    plot.fit(fit, X, y, ax=ax)
    assert len(ax.collections) == 6 and "6 of 9" in ax.get_title()
    np.testing.assert_array_equal(
        ax.collections[2].get_offsets().T, [fit.predict(X)[2].numpy(), y[2].numpy()]
    )
    with pytest.raises(ValueError, match=r"fit\[0\], X\[0\]"):
        plot.fit(fit[0], X[0], y, ax=ax)


def test_each_group_has_its_line(ax):
    x, y, groups = [0, 0, 1, 1, 5], [1, 5, 3, 4, 2], ["b", "a", "b", "a", "c"]
    plot.fit(gpureg.fit(x, y, groups=groups), x, y, groups=groups, ax=ax)
    assert legend(ax) == ["a", "b", "c"]
    assert [line.get_ydata().round(9).tolist() for line in ax.lines] == [[5, 4], [1, 3], []]


def test_intervals_and_dropped_columns(ax, rng):
    X = rng.normal(size=(30, 2))[:, [0, 0, 1]]
    fit = gpureg.fit(X, rng.normal(size=30), cov="classical")
    plot.coefficients(fit, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x0", "x1 (no estimate)", "x2"]
    np.testing.assert_allclose(ax.collections[0].get_segments()[2][:, 0], fit.conf_int()[3])


def test_boxes_leave_out_failed_problems(ax):
    y = np.arange(6.0)[:, None] * [0, 1, 2]
    y[5] = np.nan
    plot.coefficients(gpureg.fit([0, 1, 2], y), ax=ax)
    assert ax.get_yticklabels()[0].get_text() == "x0 (1 missing)"
    np.testing.assert_allclose(np.unique(ax.lines[0].get_xdata()), [1, 3])


def test_an_exact_fit_has_no_loss_curve(ax):
    with pytest.raises(ValueError, match="history="):
        plot.loss(gpureg.fit([0, 1, 2], [1, 3, 5]), ax=ax)

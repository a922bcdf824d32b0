"""Bad calls, and the `Fit` object."""

import gc
import pickle
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from conftest import ROOT
from numpy.testing import assert_allclose, assert_array_equal
from reference import noisy_problems
from scipy import sparse

from gpureg import fit
from gpureg.core import backends

X, Y = np.zeros((6, 2)), np.zeros(6)


@pytest.mark.parametrize(
    ("arrays", "options", "error", "words"),
    [
        ((X, np.zeros((6, 4))), {}, ValueError, "axis=0"),
        ((X, Y[:5]), {}, ValueError, "(6, 2) and y of shape (5,)"),
        ((X.T, Y), {}, ValueError, "X.mT"),
        ((np.zeros((4, 6)), np.zeros((4, 6))), {}, ValueError, "X[..., None]"),
        ((np.zeros((3, 6, 2)), np.zeros((3, 3, 6))), {}, ValueError, "X[..., None, :, :]"),
        ((np.zeros((3, 6, 2)), np.zeros((4, 6))), {}, ValueError, "equal, or 1"),
        ((np.zeros((1, 2049)), [0]), {}, ValueError, "limit is 2,048"),
        (([[1, 2], [3]], [1, 2]), {}, ValueError, "groups="),
        ((X + 1j, Y), {}, TypeError, "imaginary"),
        ((["1", "2"], [1, 2]), {}, TypeError, "Convert text"),
        ((np.arange(6).astype("M8[D]"), Y), {}, TypeError, "timedelta64"),
        ((torch.eye(6).to_sparse(), Y), {}, TypeError, "dense"),
        ((sparse.csr_array(X), Y), {}, TypeError, "toarray"),
        ((X, Y), {"axis": 1}, ValueError, "no axis=1"),
        ((X, Y), {"weights": Y[:5]}, ValueError, "one weight for each row"),
        ((X, Y), {"ridge": -1}, ValueError, "at least 0"),
        ((X, [Y, Y]), {"ridge": [1, np.nan]}, ValueError, "finite"),
        ((X, Y), {"ridge": [1, 2]}, ValueError, "one for each problem"),
        ((X, Y), {"ridge": 1, "cov": "HC0"}, ValueError, "Leave out cov or ridge"),
        ((X, Y), {"cov": "hc0"}, ValueError, "'HC0'"),
        ((X, Y), {"cov": "HAC"}, ValueError, "needs lags"),
        ((X, Y), {"lags": 2}, ValueError, "only to cov='HAC'"),
        ((X, Y), {"singular": "pinv"}, ValueError, "'min_norm'"),
        ((X, Y), {"nan_policy": "drop"}, ValueError, "'omit'"),
        ((X, Y), {"intercept": "no"}, TypeError, "True or False"),
        ((X, Y), {"min_obs": 2.5}, TypeError, "whole number"),
        ((X, Y), {"offsets": [0, 4, 3, 6]}, ValueError, "rises from 0"),
        ((X, Y), {"offsets": [0, 7]}, ValueError, "number of rows, 6"),
        ((X, Y), {"offsets": [0, 6], "groups": Y}, ValueError, "one of them"),
        ((X, [Y, Y]), {"groups": Y}, ValueError, "one long table"),
        ((X, Y), {"device": "gpu"}, ValueError, "'cuda'"),
        ((X, Y), {"device": "cuda:99"}, RuntimeError, "pass 'cpu'"),
    ],
)
def test_a_bad_call_names_the_remedy(arrays, options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        fit(*arrays, **options)


def test_nan_policy_raise_names_the_first_place(rng):
    features, cube = rng.normal(size=(6, 2)), rng.normal(size=(6, 3, 4))
    cube[5, 1, 2] = cube[0, 2, 0] = np.nan
    with pytest.raises(ValueError, match=re.escape("y[5, 1, 2] is NaN")):
        fit(features, cube, axis=0, nan_policy="raise")
    assert fit(features, cube, axis=0, weights=[0, 1, 1, 1, 1, 0], nan_policy="raise").ok.all()
    features[3, 1] = np.nan
    with pytest.raises(ValueError, match=re.escape("X[3, 1] is NaN")):
        fit(features, cube, axis=0, nan_policy="raise")


def test_a_device_without_kernels_falls_back_with_one_warning():
    backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="no kernels for mps") as caught:
        places = [backends.place(torch.device("mps"), None) for _ in range(2)]
    assert places == [(backends.CPU, backends.CPU)] * 2 and len(caught) == 1


@pytest.mark.parametrize(
    "key",
    [
        1,
        (1, 2),
        (..., 0),
        np.s_[::-1, 1:],
        np.s_[:, None],
        [1, 0],
        np.eye(2, 3, dtype=bool),
        np.array([1, 0])[::-1],
    ],
)
def test_indexing_follows_numpy(compiled_target, rng, key):
    result = compiled_target.run(fit, *noisy_problems(rng, (2, 3, 9), 2), cov="HC0")
    places = np.arange(6).reshape(2, 3)[key]
    assert result[key].shape == places.shape
    assert_array_equal(result[key].params, result.params.reshape(6, 3)[places])
    assert_allclose(result[key].stderr, result.stderr.reshape(6, 3)[places], rtol=1e-14)


def test_misusing_a_fit(rng):
    features, y = noisy_problems(rng, (2, 9), 2)
    result, grouped = fit(features, y), fit(features[0], y[0], groups=[0] * 9)
    for call, error, words in [
        (lambda: result.stderr, ValueError, "cov="),
        (lambda: result[0, 0], IndexError, "too many"),
        (lambda: result.predict(np.zeros((4, 3))), ValueError, "2 features"),
        (lambda: result.predict(np.zeros((3, 4, 2))), ValueError, "broadcast"),
        (lambda: result.predict(features[0], [0] * 9), ValueError, "no groups"),
        (lambda: grouped.predict(features[0]), ValueError, "Pass groups="),
        (lambda: grouped.group(5), KeyError, "label 5"),
        (lambda: fit(features, y, cov="HC0").conf_int(95), ValueError, "below 1"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_text():
    result = fit([0, 1, 2, 3], [[1, 2, 2, 4], [1, np.nan, np.nan, np.nan]], cov="classical")
    assert "shape=(2,)" in repr(result) and "OK=1, TOO_FEW_ROWS=1, rows left out=3" in repr(result)
    assert re.search(r"x0 +0\.9 +0\.264575 +3\.40168", result[0].summary())
    assert re.search(r"intercept +1( +0\.9){5}", result.summary())


def test_a_fit_pickles_and_does_not_keep_its_inputs(compiled_target, rng):
    features, y = noisy_problems(rng, (12,), 2)
    result = compiled_target.run(fit, features, y, groups=["a", "b"] * 6, cov="HC1")
    inputs = weakref.ref(features), weakref.ref(y)
    del features, y
    gc.collect()
    assert [reference() for reference in inputs] == [None, None]
    assert_array_equal(pickle.loads(pickle.dumps(result)).group("b").pvalue, result.pvalue[1])


def test_the_import_is_light_and_the_cpu_needs_no_triton():
    program = """
import sys, torch
before = set(sys.modules)
import gpureg
heavy = {"triton", "numba", "scipy", "narwhals", "matplotlib", "xarray", "dask", "pandas"}
assert not heavy & (set(sys.modules) - before)
sys.modules["triton"] = None
print(gpureg.fit([0, 1, 2], [1, 3, 4]).backend)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "cpu\n"

"""The stored file: old ones open, bad ones are refused, and a failed save harms nothing."""

import io
import json
import os
import pickle
import stat
import typing
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from stored.make import LABEL, NOON

import gpureg
from gpureg.api.loading import LAYOUTS, RECORDS
from gpureg.core.archive import VERSION
from gpureg.core.stored_columns import KINDS
from gpureg.core.storing import store
from gpureg.kernels.records import Sums
from gpureg.results.saved import saved_fit
from gpureg.results.values import Values

STORED = ROOT / "tests" / "stored"
LINES = [[1.3, 1.8], [5, -1]]
PINNED_RECORDS = {
    "SavedFit": "kind values setup sweep",
    "Values": "params status n_obs residual_norm r2 rank has_constant covariance rounded training windows "
    "n_effective decay_sum origin n_rows group levels tuning reweighted",
    "Reweighted": "n_iter scale",
    "Tuning": "best loss",
    "Covariance": "root rounding ratio n_clusters",
    "Levels": "seen hidden",
    "Training": "n_iter lr loss_sums history run",
    "Windows": "place left_out row",
    "Moments": "shape _sums _n_rows _eps _origin _setup",
    "Sums": "shift gram squares n_obs poisoned",
    "Setup": "method intercept cov backend output labelling labels n_rows n_unlabelled names source history "
    "curves is_sweep covariates tuned grid loss",
    "Output": "dtype device",
    "Labelling": "features batch rows keys design_axes",
    "Axis": "size labels dim of_columns",
    "Key": "name zone",
    "FittedFrame": "design by order library keys has_target_key labels exposure",
    "Design": "targets factors features state clock",
    "Factor": "name column expression levels keys coding",
    "Clock": "unit origin kinds",
    "Curves": "pieces n_items width",
    "Piece": "items columns losses",
}
PINNED_KINDS = """
    tuple list dict float bytes decimal uuid date time datetime timedelta zone tensor dtype device objects
    numpy.str numpy.bytes numpy.scalar arrow.table polars.series polars.frame xarray.cftimes
    cftime.datetime cftime.360Day cftime.AllLeap cftime.Gregorian cftime.Julian cftime.NoLeap
    cftime.ProlepticGregorian pandas.NA pandas.NaT pandas.timestamp pandas.timedelta pandas.period
    pandas.interval pandas.times pandas.periods pandas.intervals pandas.categorical pandas.nullable
    pandas.text pandas.arrow pandas.index pandas.range pandas.levels pandas.frame
"""
CHANGED = (
    "Stored files hold these names. A change needs a new format version (VERSION in core/archive.py), and "
    "a migration unless it only adds a kind, a record or a field with a default. Then update the pins."
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit"


@pytest.fixture
def fit():
    return gpureg.load(STORED / "v1-exact.gpureg")


def test_the_stored_names_are_pinned():
    fields = {cls.__name__: set(cls.__annotations__) for cls in RECORDS}
    assert fields == {name: set(own.split()) for name, own in PINNED_RECORDS.items()}, CHANGED
    assert (VERSION, set(KINDS)) == (1, set(PINNED_KINDS.split())), CHANGED


def named_by(hint):
    return [hint, *(own for argument in typing.get_args(hint) for own in named_by(argument))]


def test_every_record_and_tensor_is_in_the_tables_of_load():
    def tensors(cls, prefix=""):
        for field, hint in typing.get_type_hints(cls).items():
            for own in named_by(hint):
                if own is torch.Tensor:
                    yield prefix + field
                elif hasattr(own, "_fields"):
                    yield from tensors(own, f"{prefix}{field}.")

    hints = [own for cls in RECORDS for hint in typing.get_type_hints(cls).values() for own in named_by(hint)]
    assert {hint for hint in hints if hasattr(hint, "_fields")} <= set(RECORDS)
    assert len({cls.__name__ for cls in RECORDS}) == len(RECORDS)
    assert {*tensors(Values), *tensors(Sums)} == set(LAYOUTS)


def test_an_exact_fit_of_version_1(fit):
    assert repr(fit.groups.tolist()) == repr([("a", *LABEL), ("b", *LABEL)])
    np.testing.assert_allclose(fit.params, LINES)
    np.testing.assert_allclose(fit.stderr[0], np.sqrt([0.63, 0.18]))
    np.testing.assert_allclose(fit.predict([10], [("b", *LABEL)]), [-5])


def test_a_sweep_of_version_1():
    fit = gpureg.load(STORED / "v1-sweep.gpureg")
    torch.testing.assert_close(fit.params, torch.tensor([5.0, -1.0], dtype=torch.float64))
    assert fit.sweep.lr.tolist() == [0.5, 1.0] and fit.sweep.history[0, 0] > fit.sweep.history[0, 1]


def test_a_rolling_fit_of_version_1():
    fit = gpureg.load(STORED / "v1-rolling.gpureg")
    assert fit.to_frame().index.equals(pd.date_range(NOON, periods=8))
    assert fit.last().to_frame().shop.cat.categories.tolist() == ["a", "b"]
    np.testing.assert_allclose(fit.last().params, LINES)


@pytest.mark.parametrize("name, library", [("polars", "polars"), ("arrow", "pyarrow")])
def test_frames_of_version_1(name, library):
    fit = gpureg.load(STORED / f"v1-{name}.gpureg")
    assert type(fit.to_frame()).__module__.startswith(library)
    assert fit.to_frame("pandas").shop.tolist() == ["a", "b"]
    np.testing.assert_allclose(fit.predict(pd.DataFrame({"shop": ["b", "a"], "x": 10})), [-5, 19.3])


def test_a_formula_of_version_1():
    fit = gpureg.load(STORED / "v1-formula.gpureg")
    new = pd.DataFrame({"shop": list("abb"), "x": 10, "kind": list("vuv"), "day": pd.Timestamp(NOON)})
    assert fit.param_names == ["intercept", "center(x)", "kind[T.v]", "I(day > 9)"]
    assert fit.n_clusters.tolist() == [4] * 4 and fit.time_origin == np.datetime64("2024-07-01T10")
    np.testing.assert_allclose(fit.predict(new).y, [17.5, -5, np.nan])


def test_a_stored_expression_runs_no_code(path):
    saved = saved_fit(gpureg.load(STORED / "v1-formula.gpureg"))
    source, marker = saved.setup.source, path.with_name("marker")
    for text in (
        f"open({str(marker)!r}, 'w')",
        "np.save('marker', x)",
        "x.__class__",
        "center(x, [open][0])",
    ):
        factors = (source.design.factors[0]._replace(expression=text), *source.design.factors[1:])
        changed = source._replace(design=source.design._replace(factors=factors))
        store(path, saved._replace(setup=saved.setup._replace(source=changed)))
        with pytest.raises(ValueError, match=r"A formula cannot hold|must be written out"):
            gpureg.load(path)
    assert not marker.exists()


def test_moments_of_version_1():
    moments = gpureg.load(STORED / "v1-moments.gpureg") + gpureg.Moments.of([10], [-5], groups=["b"])
    np.testing.assert_allclose(moments.fit().params, LINES)
    assert moments.fit().n_obs.tolist() == [4, 5]


def test_the_file_is_numpys_zip_at_the_very_path(fit, path):
    fit.save(path)
    assert list(path.parent.iterdir()) == [path]
    with np.load(path, allow_pickle=False) as members:
        assert json.loads(members["header.json"])["version"] == 1
        np.testing.assert_array_equal(members["0"], fit.params)


@pytest.mark.skipif(os.name != "posix", reason="modes and links")
def test_permissions_and_links_are_as_open_would_leave_them(fit, path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    fit.save(path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    fit[0].save(link)
    assert link.is_symlink() and gpureg.load(path).shape == () and stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("step", ["numpy.lib.format.write_array", "os.fsync", "os.replace"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file(fit, path, monkeypatch, step, error):
    def fail(*arguments, **options):
        raise error

    path.write_text("old")
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(step, fail)
        fit.save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_paths_that_lead_nowhere(fit, path):
    with pytest.raises(FileNotFoundError):
        gpureg.load(path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        fit.save(path / "inside")
    with pytest.raises(ValueError, match="is a folder"):
        fit.save(path.parent)


def test_foreign_and_truncated_files(fit, path):
    whole, arrays = (STORED / "v1-exact.gpureg").read_bytes(), io.BytesIO()
    np.savez(arrays, params=fit.params)
    for content in (pickle.dumps(fit), arrays.getvalue(), *(whole[:n] for n in range(0, len(whole), 97))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged, or is not a file that gpureg saved"):
            gpureg.load(path)


def test_a_flipped_bit_is_refused_or_harmless(fit, path):
    fit.save(path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            gpureg.load(path).save(path)
        except ValueError as error:
            assert "is damaged" in str(error)
        else:
            assert path.read_bytes() == whole


def edited(path, name, edit):
    with zipfile.ZipFile(STORED / "v1-exact.gpureg") as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            new.writestr(member, edit(old.read(member)) if member == name else old.read(member))
    return path


@pytest.mark.parametrize(
    "old, new",
    [
        (b'"version":1', b'"version":2'),
        (b'"Covariance"', b'"Later"'),
        (b'"ratio"', b'"later"'),
        (b'"tensor"', b'"later"'),
    ],
)
def test_newer_files(path, old, new):
    with pytest.raises(ValueError, match="A newer gpureg saved it"):
        gpureg.load(edited(path, "header.json", lambda header: header.replace(old, new)))


def test_absent_fields_take_their_defaults(fit, path):
    loaded = gpureg.load(
        edited(path, "header.json", lambda header: header.replace(b',"is_sweep":false', b""))
    )
    assert b"is_sweep" not in path.read_bytes() and loaded.setup.is_sweep is False


def test_a_pickled_array_is_not_read(path):
    np.save(objects := io.BytesIO(), np.array([None]))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        gpureg.load(edited(path, "0.npy", lambda _: objects.getvalue()))


def spoilt(record):
    """Copies of `record`, each with one tensor too short, of another type, or no tensor."""
    for name, field in record._asdict().items():
        if isinstance(field, torch.Tensor):
            wrong = [field[:-1], field[..., None], field.to(torch.uint8), field.numpy()]
            wrong += [field[..., :-1]] * (name not in ("history", "params"))  # which set their own widths
        else:
            wrong = spoilt(field) if hasattr(field, "_asdict") else []
        yield from (record._replace(**{name: own}) for own in wrong)


def test_tensors_that_do_not_match_the_batch_are_refused(fit, path):
    sweep, rolling, moments = (
        gpureg.load(STORED / f"v1-{name}.gpureg") for name in ("sweep", "rolling", "moments")
    )
    saved = saved_fit(fit)
    records = [
        *(saved._replace(values=own) for own in spoilt(fit.tensors)),
        *(saved_fit(rolling)._replace(values=own) for own in spoilt(rolling.tensors)),
        *(
            saved_fit(sweep)._replace(sweep=saved_fit(sweep.sweep)._replace(values=own))
            for own in spoilt(sweep.sweep.tensors)
        ),
        *(gpureg.Moments(**vars(moments) | {"_sums": own}) for own in spoilt(moments._sums)),
        *(gpureg.Moments(**vars(moments) | {name: torch.ones(1)}) for name in ("_n_rows", "_eps", "_origin")),
        gpureg.Moments(**vars(moments) | {"shape": (1, 2)}),
        saved._replace(values=fit.tensors._replace(r2=None)),
        saved._replace(values=fit.tensors._replace(params=fit.tensors.params[:, :1])),
        saved._replace(setup=fit.setup._replace(intercept=2)),
    ]
    for record in records:
        store(path, record)
        with pytest.raises(ValueError, match="is damaged"):
            gpureg.load(path)

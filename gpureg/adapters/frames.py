"""`fit_frame`: regressions on the columns of a data frame."""

from collections.abc import Sequence
from typing import Any

from ..core.arrays import is_lazy
from ..core.columns import native
from ..core.tracing import untraced
from ..inputs import frames
from ..results.fit import Fit
from .dask_frames import fit_dask_frame
from .local_frames import fit_local_frame
from .methods import fit_function
from .models import model_of


@untraced
def fit_frame(
    df: Any,
    formula: str | None = None,
    *,
    y: str | Sequence[str] | None = None,
    x: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    method: str = "exact",
    **options: Any,
) -> Fit:
    """Regress a column of a frame on others, once for each group.

    Args:
        df: A pandas, Polars, PyArrow or Dask frame of N rows. Nulls count as NaN.
        formula: In place of `y` and `x`, such as "log(sales) ~ log(price) + C(promo)". It needs formulaic.
        y: The name of the target, or a list of K, which adds a key "target".
        x: The names of the features. Text or categories give an indicator for each level but the first.
        by: The names of the keys. Rows that lack a key are left out.
        time_unit: For features that are times: "s", "m", "h", "D" or "Y". Dates count from the earliest.
        method: "exact", "cv", "glm", "robust", "sgd", "gd" or "rolling". A Dask frame takes the first four.
        options: Those of the method's own function. `weights`, `exposure`, `order` and `folds` may be a
            column's name, and `clusters` and `covariates` one or a list.

    Returns:
        A `Fit` whose `coef` is (G, d) in the order of the sorted keys, (d,) without `by`, or (N, d) if
        rolling; or (G * K, d), with each group's targets together. Its `to_frame`, `predict` and
        `residuals` work in frames.

    >>> import gpureg, pandas as pd
    >>> df = pd.DataFrame({"shop": list("aabb"), "price": [1, 2, 1, 3], "sales": [9, 7, 4, 2]})
    >>> gpureg.fit_frame(df, y="sales", x="price", by="shop").to_frame().iloc[:, :6]
      shop  intercept  coef_price   r2  n_obs  status
    0    a       11.0        -2.0  1.0      2       0
    1    b        5.0        -1.0  1.0      2       0
    """
    df = native(df)
    fit_function(method, options)  # these two refuse a bad call before any column is looked up
    if not is_lazy(df):
        frames.frame_library(df)
    model = model_of(df, formula, y, x, by, time_unit, options)
    return (fit_dask_frame if is_lazy(df) else fit_local_frame)(df, model, method, options)

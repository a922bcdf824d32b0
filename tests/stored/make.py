"""Write the files that `test_stored_format.py` opens: `python -m tests.stored.make`, from the root.

They stand for the files that users hold. Once a format version is released, never write its files again.
"""

import datetime as dt
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pyarrow as pa
import torch

import gpureg
from gpureg.core.archive import VERSION

# Shop a lies about 1.3 + 1.8 x, and shop b on 5 - x.
TABLE = {"shop": list("aaaabbbb"), "x": [0.0, 1, 2, 3] * 2, "y": [1.0, 4, 4, 7, 5, 4, 3, 2]}
NOON = dt.datetime(2024, 7, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))
LABEL = ("a", b"b", 1, 0.5, True, NOON, NOON.date(), NOON.time(), dt.timedelta(1, 2, 3))
LABEL += (Decimal("1.10"), uuid.UUID(int=7))


def examples():
    shops, x, y = TABLE.values()
    frame = pd.DataFrame(TABLE, pd.date_range(NOON, periods=8)).astype({"shop": "category"})
    model = {"y": "y", "x": "x", "by": "shop"}
    return {
        "exact": gpureg.fit(x, y, groups=[(shop, *LABEL) for shop in shops], cov="classical"),
        "sweep": gpureg.fit_gd(torch.tensor(x[4:]), torch.tensor(y[4:]), lr=[0.5, 1.0], history="full"),
        "rolling": gpureg.fit_frame(frame, **model, method="rolling", window=4),
        "polars": gpureg.fit_frame(pl.DataFrame(TABLE), **model),
        "arrow": gpureg.fit_frame(pa.table(TABLE), **model),
        "formula": gpureg.fit_frame(
            frame.assign(z=y, day=frame.index, kind=list("uvuvuuuu")),
            "y + log(z) ~ center(x) + kind + I(day > 9)",
            by="shop",
            time_unit="D",
            cov="cluster",
            clusters="x",
        ),
        "moments": gpureg.Moments.of(x, y, groups=shops),
    }


if __name__ == "__main__":
    for name, example in examples().items():
        example.save(Path(__file__).with_name(f"v{VERSION}-{name}.gpureg"))

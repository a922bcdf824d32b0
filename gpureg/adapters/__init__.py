"""`fit_frame` and `fit_xarray`. They hold no numerics."""

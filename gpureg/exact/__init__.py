"""`fit` and `Moments`."""

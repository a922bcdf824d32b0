"""`fit_rolling`."""

"""Dask collections as tasks. Nothing here is imported until a call is given one."""

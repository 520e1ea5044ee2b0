"""Errors, logging, atomic writes, the format upgrade, devices, DDP, Dask and fast operations."""

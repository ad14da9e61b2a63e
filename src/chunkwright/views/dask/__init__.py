"""Values that Dask computes: each task once, within a bound on memory."""

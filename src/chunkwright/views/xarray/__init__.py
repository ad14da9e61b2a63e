"""An xarray object as a source. Only this package and the engine import xarray."""

"""Rounding within a stated error, as a view."""

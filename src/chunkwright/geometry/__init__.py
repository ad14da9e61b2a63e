"""Grids, selections and schemas. Nothing here touches a file."""

"""`update`: add steps to an archive in place, as one commit."""

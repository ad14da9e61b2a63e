"""What each format says about its objects, and where their chunks lie."""

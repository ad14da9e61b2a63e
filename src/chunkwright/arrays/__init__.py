"""Open files as users see them: groups, arrays and attributes."""

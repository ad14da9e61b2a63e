"""Trees over other trees. They pick or combine data, and copy nothing."""

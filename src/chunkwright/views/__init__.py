"""Functions from trees to a tree. They pick or combine data, and copy nothing."""

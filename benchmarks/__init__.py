"""Speed as ratios to peers. docs/benchmarks.md gives the method, and how to add a row."""

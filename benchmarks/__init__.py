"""Speed as ratios to peers, measured in one run. docs/benchmarks.md gives method and figures."""

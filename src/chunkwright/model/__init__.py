"""Pure values and contracts: geometry, specs, trees, backings, units and limits."""

"""Packed datasets: items in, shuffled batches out."""

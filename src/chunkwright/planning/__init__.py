"""Chunk shapes, costs and rechunking strategies, as pure functions of plain values."""

"""The size of a chunk that several variables share: that of the largest of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chunkwright.geometry.types import Shape


class Member(NamedTuple):
    """One data variable: the dataset's dimensions that it has, by position, and its item size."""

    dims: tuple[int, ...]
    itemsize: int


@dataclass(frozen=True, slots=True)
class RatioProblem:
    lengths: Shape
    ratios: tuple[int, ...]
    """The relative number of chunks along each dimension; -1 keeps it whole."""
    members: tuple[Member, ...]
    target: int
    tolerance: float

    def nbytes(self, chunks: Sequence[int]) -> int:
        return max(
            member.itemsize * math.prod(chunks[dim] for dim in member.dims)
            for member in self.members
        )

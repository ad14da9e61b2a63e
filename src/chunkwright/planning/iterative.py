"""Chunks in a given ratio, scaled down in whole steps: the "iterative" method of dynamic-chunks.

The size never rises with the scale, so bisection finds what that package finds by trying all.
"""

from bisect import bisect_left

from chunkwright.geometry.types import Shape
from chunkwright.planning.sizing import RatioProblem


def iterative_chunks(problem: RatioProblem) -> Shape | None:
    """The shape nearest the target in size, if it is within tolerance, ends included."""
    chunks = iterative_nearest(problem)[0]
    low, high = (problem.target * (1 + sign * problem.tolerance) for sign in (-1, 1))
    return chunks if low <= problem.nbytes(chunks) <= high else None


def iterative_nearest(problem: RatioProblem) -> list[Shape]:
    """The shapes on either side of the target, nearest first; the lower scale wins a tie."""
    scales = range(1, max(_scaled(problem, 1)) + 1)

    def first_within(nbytes: int) -> int:
        return bisect_left(
            scales, True, key=lambda s: problem.nbytes(_scaled(problem, s)) <= nbytes
        )

    below = first_within(problem.target)
    indexes = [below] if below < len(scales) else []
    if below > 0:
        indexes.insert(0, first_within(problem.nbytes(_scaled(problem, scales[below - 1]))))
    shapes = [_scaled(problem, scales[index]) for index in indexes]
    return sorted(shapes, key=lambda chunks: abs(problem.nbytes(chunks) - problem.target))


def _scaled(problem: RatioProblem, scale: int) -> Shape:
    return tuple(
        length if ratio == -1 else max(1, round(length / ratio / scale))
        for length, ratio in zip(problem.lengths, problem.ratios, strict=True)
    )

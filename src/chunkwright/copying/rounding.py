"""What a copy that rounds tells its user, before and after."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from chunkwright.cf.quantization import Rounding, other_roundings
from chunkwright.copying.plan import CopyPlan
from chunkwright.copying.report import RechunkReport
from chunkwright.copying.request import CopyRequest
from chunkwright.model.compression import Auto
from chunkwright.model.messages import listing, warn
from chunkwright.model.tree import Tree
from chunkwright.views.rounding.accuracy import Accuracy
from chunkwright.views.rounding.choice import readable_attrs
from chunkwright.views.rounding.view import RoundedView
from chunkwright.views.select.companions import is_within

if TYPE_CHECKING:
    from chunkwright.copying.batch.report import FileReport


def roundings_of(source: Tree) -> Mapping[str, Rounding]:
    return source.roundings if isinstance(source, RoundedView) else {}


def warn_of_rounding(request: CopyRequest, source: Tree, plan: CopyPlan) -> None:
    """Warn if rounding will destroy the original, add to an earlier error, or gain nothing."""
    rounded, accuracy = roundings_of(source), request.source_options.accuracy
    if rounded and request.in_place:
        warn(
            f"rounding {request.target!r} in place cannot be undone: the exact values of "
            f"{listing(map(repr, rounded))} will be gone."
        )
    if again := list(_rounded_before(source)):
        warn(
            f"the source is rounded already: {listing(again)}. The limit is against those values, "
            "so the errors add up. Round the exact data if you still have it."
        )
    bare = [path for path in rounded if plan.arrays[path].target.codec == "none"]
    if bare and not isinstance(request.compression, Auto):
        warn(
            f"rounding saves space only with compression, and {listing(map(repr, bare))} will have "
            "none. Add compression='auto' (--compression auto)."
        )
    if accuracy and not (rounded or accuracy.lenient):
        warn(
            f"nothing in {source.location!r} is rounded. That is done only to floats that are not "
            "packed and are no coordinates, and only by a limit coarser than their type."
        )


def _rounded_before(source: Tree) -> Iterator[str]:
    for path, rounding in roundings_of(source).items():
        attrs = readable_attrs(cast(RoundedView, source).source_of(path), path)
        if before := other_roundings(attrs, rounding):
            yield f"{path!r} to {before}"


def with_errors(
    report: RechunkReport, source: Tree, errors: Mapping[str, float | None] | None
) -> RechunkReport:
    """Add how each array is rounded and, but for a dry run, the `errors` that were measured."""
    rounded = roundings_of(source)
    arrays = (
        replace(
            array,
            rounding=str(rounded[array.name]),
            max_error=None if errors is None else errors.get(array.name, 0.0),
        )
        if array.name in rounded
        else array
        for array in report.arrays
    )
    return replace(report, arrays=tuple(arrays))


def warn_of_idle_limits(accuracy: Accuracy, files: Iterable["FileReport"]) -> None:
    """In a batch, a file may lack a variable. One that no file had is likely to be misspelled."""
    files = list(files)
    if any(file.status in ("skipped", "failed") for file in files):
        return
    rounded = {path for file in files for path in file.max_errors}
    for name, limit in accuracy.limits:
        if limit.amount and not any(is_within(path, name) for path in rounded):
            what = "all variables" if name == "/" else repr(name[1:])
            warn(f"the limit for {what} rounded nothing in any file.")

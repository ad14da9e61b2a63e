"""Back a plan up: calibrate its costs, measure its shapes, draw its trade-off."""

import os
from dataclasses import replace

from chunkwright.advice.calibrate import calibration
from chunkwright.advice.measure import measurement
from chunkwright.advice.plot import check_picture, draw
from chunkwright.advice.samples import can_sample
from chunkwright.advice.sources import Source
from chunkwright.errors import OptionError
from chunkwright.messages import warn
from chunkwright.planning.plan import Plan
from chunkwright.planning.planner import make_plan
from chunkwright.planning.proposal import ArrayPlan

_MOST_CODECS = 3


def with_evidence(
    plan: Plan,
    source: Source,
    *,
    calibrate: bool,
    measure: bool,
    plot: str | os.PathLike[str] | None,
) -> Plan:
    """Each kind of evidence is about the largest array that can give it."""
    request = plan._request
    if not any(array._workload for array in plan.arrays.values()):
        raise OptionError(
            "there are no reads to calibrate, measure or plot. Name how an array will be read, "
            "such as --read time or reads=[{'time': -1}]."
        )
    if source.read is None and (calibrate or measure):
        raise OptionError("a Schema has no values to calibrate or measure with. Plan from a file.")
    if plot is not None:
        check_picture(plot)
    if (calibrate or measure) and not _sampled(plan, source):
        warn("nothing was timed: no array that is read holds values of a fixed size.")
        calibrate = measure = False
    if calibrate:
        largest: dict[str, ArrayPlan] = {}
        for array in _sampled(plan, source):
            largest.setdefault(array._subject.codec, array)
        chosen = list(largest.items())[:_MOST_CODECS]
        models = {codec: calibration(source, array, request) for codec, array in chosen}
        plan = make_plan(source.subjects, request, dims=source.dims, models=models)
    if measure:
        plan = replace(plan, _measurement=measurement(source, _sampled(plan, source)[0], request))
    if plot is not None:
        draw(next(each for each in plan.arrays.values() if each._workload), request.sizes, plot)
    return plan


def _sampled(plan: Plan, source: Source) -> list[ArrayPlan]:
    tree = source.tree
    return [
        each
        for each in plan.arrays.values()
        if each._workload and can_sample(each._subject)
        if tree is None or tree.describe(each._subject.path).route != "unreadable"
    ]

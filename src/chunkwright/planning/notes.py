"""What a plan assumed and decided, in sentences."""

from collections.abc import Iterator, Sequence

from chunkwright.planning.proposal import ArrayPlan, Measurement
from chunkwright.planning.request import Request
from chunkwright.planning.tables import chunks_text
from chunkwright.units import format_size

NOTHING_TO_CHUNK = (
    "No array here can have chunks: scalars have none, and virtual or linked data "
    "stays where it lies unless links are followed (--follow-links)."
)

_STORAGE_WORDS = {
    "local": "a local disk",
    "parallel": "a parallel file system",
    "object": "object storage",
}
_CLEARLY = 1.25
"""Timings that differ by less may differ by chance."""


def notes(
    arrays: Sequence[ArrayPlan],
    method: str,
    request: Request,
    kept: int,
    measurement: Measurement | None,
) -> list[str]:
    if not arrays:
        return ["No array needs new chunks: coordinates stay whole." if kept else NOTHING_TO_CHUNK]
    found = [_method(method, request), *_caveats(arrays[0], request)]
    if measurement is not None:
        found.append(_verdict(measurement, request))
    if kept:
        found.append(
            "One other array keeps its layout."
            if kept == 1
            else f"{kept:,} other arrays keep their layout."
        )
    return found


def _method(method: str, request: Request) -> str:
    low, high = map(format_size, request.sizes)
    if method == "default":
        return "No reads were given, so the shape favours no axis. Name them for a better one."
    if method == "workload":
        chosen = "Least predicted time" if request.reads or request.appends else "No axis favoured"
        return f"{chosen} among chunks of {low} to {high}, before compression."
    if method == "whole":
        return "The data is smaller than the size asked for, so it is one chunk."
    if method == "iterative" and request.method == "auto":
        return f"No even divisors give {low} to {high}, so the iterative method chose the shape."
    return f"The {method} method chose the shape, for a size of {low} to {high}."


def _caveats(lead: ArrayPlan, request: Request) -> Iterator[str]:
    subject, workload = lead._subject, lead._workload
    if lead.shards and request.shards is None:
        smallest = format_size(request.storage.file_nbytes)
        yield f"Chunks under {smallest} are too small for a file each, so shards gather them."
    if workload is None:
        return
    low, high = request.sizes
    if subject.nbytes_of(workload.shape) < low:
        yield f"{subject.name} is smaller than that, so it is one chunk."
    elif not low <= subject.nbytes_of(lead.chunks) <= high:
        yield f"No shape of {subject.name} has such a size, so this is the nearest."
    if subject.stored and subject.chunks != lead.chunks and request.reads and not request.appends:
        present = workload.as_stored.mean_seconds(subject.chunks)
        if present <= workload.mean_seconds(lead.chunks):
            yield f"As it is stored now, {subject.name} is predicted to read at least as fast."
    for key, length, planned in zip(subject.keys, subject.whole, workload.shape, strict=True):
        if planned != length:
            yield f"Dimension {key} is unlimited, and is planned as if it were {planned:,} long."
    place = _STORAGE_WORDS[request.storage.name]
    if workload.model.calibrated:
        yield f"Times are for {place}, calibrated on this machine with the data's own chunks."
    else:
        yield f"Times are typical of {place} and two cores. Calibrate for those of this machine."


def _verdict(measurement: Measurement, request: Request) -> str:
    if request.storage.name != "local":
        return "The sample lay on this machine, so its times leave out the waits of that storage."
    seconds = [measurement.sample.mean(trial.measured_seconds) for trial in measurement.trials]
    gain = seconds[0] / min(seconds)
    if gain <= _CLEARLY:
        return "The measurement bears the plan out: no shape tried was clearly faster."
    fastest = measurement.trials[seconds.index(min(seconds))]
    return f"On the sample, {chunks_text(fastest.chunks)} was {gain:.1f} times as fast as the plan."

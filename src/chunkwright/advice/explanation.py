"""A plan's explanation, laid out once and rendered for a terminal or a notebook."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from chunkwright.advice.tables import chunks_text, dtype_text, number_text, shape_text, table_lines
from chunkwright.model.compression import Compression
from chunkwright.model.grid import Grid
from chunkwright.model.messages import listing, printable
from chunkwright.model.types import Shape
from chunkwright.model.units import format_seconds, format_size
from chunkwright.planning.planner import ArrayPlan, Measurement
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.variable import Variable

_MOST_KINDS = 6
_MOST_NAMES = 4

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


class Section(NamedTuple):
    """A titled part of an explanation: a table, some lines of text, or code."""

    title: str
    rows: Sequence[Sequence[str]] = ()
    """A table, whose first row is its head."""
    lines: Sequence[str] = ()
    code: bool = False


def sections(
    arrays: Sequence[ArrayPlan],
    measurement: Measurement | None,
    notes: list[str],
    snippets: dict[str, str],
) -> list[Section]:
    """Lay out a plan: a table for each kind of array, then timings, notes and code."""
    kinds: dict[ArrayPlan, list[str]] = {}
    for each in arrays:
        # Arrays share a table if it would read the same, and it shows no settings of a codec.
        spec = replace(each._variable.spec, compression=Compression(each._variable.spec.codec))
        nameless = replace(each, _variable=replace(each._variable, path="", spec=spec))
        kinds.setdefault(nameless, []).append(each._variable.name)
    # Where there is data to speak of, its coordinates need only a line.
    indexes = [names[0] for kind, names in kinds.items() if kind._variable.index]
    data = [(kind, names) for kind, names in kinds.items() if not kind._variable.index]
    found = [_array(kind, names) for kind, names in data[:_MOST_KINDS]]
    if indexes:
        notes = [*notes, f"Coordinates in one chunk: {listing(indexes, _MOST_NAMES)}."]
    if hidden := sum(len(names) for _, names in data[_MOST_KINDS:]):
        notes = [*notes, f"{hidden:,} smaller arrays are not shown; the JSON form has them all."]
    if measurement is not None:
        found.append(_measured(measurement))
    found.append(Section("Notes", lines=notes))
    for tool, code in snippets.items():
        found.append(Section(f"For {tool}", lines=code.split("\n"), code=True))
    return found


def as_text(parts: Sequence[Section]) -> str:
    blocks = []
    for part in parts:
        lines = [*table_lines(part.rows), *map(printable, part.lines)]
        blocks.append("\n".join([printable(part.title), *(f"  {line}" for line in lines)]))
    return "\n\n".join(blocks)


def as_html(parts: Sequence[Section]) -> str:
    blocks = []
    for part in parts:
        blocks.append(f"<p><strong>{_escaped(part.title)}</strong></p>")
        if part.rows:
            head, *body = part.rows
            rows = [_html_row(head, "th"), *(_html_row(row, "td") for row in body)]
            blocks.append(f"<table>{''.join(rows)}</table>")
        lines = [_escaped(line) for line in part.lines]
        if part.code:
            blocks.append("<pre>" + "\n".join(lines) + "</pre>")
        elif lines:
            blocks.append("<ul>" + "".join(f"<li>{line}</li>" for line in lines) + "</ul>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _html_row(cells: Sequence[str], tag: str) -> str:
    style = 'style="text-align:left;white-space:pre"'
    return "<tr>" + "".join(f"<{tag} {style}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _array(array: ArrayPlan, names: Sequence[str]) -> Section:
    variable = array._variable
    spec = variable.spec
    sharded = bool(spec.shards or array.shards)
    labels = ["chunks", "chunk size", "chunk count"]
    labels += ["shards", "shard size", "shard count"] if sharded else []
    layouts: dict[str, tuple[Shape | None, Shape | None]] = {}
    if variable.has_layout:
        layouts["present"] = (spec.chunks, spec.shards)
    layouts["proposed"] = (array.chunks, array.shards)
    columns = [
        [*_unit(variable, chunks, "contiguous"), *(_unit(variable, shards, "none") * sharded)]
        for chunks, shards in layouts.values()
    ]
    rows = [["", *layouts], *map(list, zip(labels, *columns, strict=True))]
    rows += _query_rows(array)
    codec = {"none": "uncompressed", "auto": "codec from the values"}.get(
        variable.codec, variable.codec
    )
    facts = shape_text(spec.shape, spec.dims), dtype_text(spec.dtype), format_size(variable.nbytes)
    return Section(f"{listing(names, _MOST_NAMES)}: {', '.join([*facts, codec])}", rows)


def _unit(variable: Variable, shape: Shape | None, otherwise: str) -> list[str]:
    if shape is None:
        return [otherwise, "-", "-"]
    count = Grid(variable.spec.shape, shape).count
    return [shape_text(shape), format_size(variable.nbytes_of(shape)), f"{count:,}"]


def _query_rows(array: ArrayPlan) -> Iterator[list[str]]:
    costs = [(query, list(sides.values())) for query, sides in array._costs()]
    for query, sides in costs:
        coded = "decoded" if query.append_axis is None else "encoded"
        yield [query.label + (f" (weight {query.weight:g})" if len(costs) > 1 else "")]
        yield ["  chunks touched", *(number_text(side.chunks_touched) for side in sides)]
        yield [f"  bytes {coded} per byte wanted", *(number_text(s.amplification) for s in sides)]
        yield _time_row("  predicted time", [side.seconds for side in sides])
    if array._workload and len(costs) > 1:
        columns = zip(*([side.seconds for side in sides] for _, sides in costs), strict=True)
        yield _time_row("weighted mean time", [array._workload.mean(each) for each in columns])


def _time_row(label: str, seconds: Sequence[float]) -> list[str]:
    row, gain = [label, *map(format_seconds, seconds)], seconds[0] / seconds[-1]
    if gain > 1.05:
        row[-1] += f" ({number_text(gain)}x faster)"
    elif gain < 0.95:
        row[-1] += f" ({number_text(1 / gain)}x slower)"
    return row


def _measured(measurement: Measurement) -> Section:
    sample = measurement.sample
    rows = [["chunks", "", "stored", *(query.label for query in sample.queries), "weighted mean"]]
    for trial in measurement.trials:
        pairs = list(zip(trial.measured_seconds, trial.predicted_seconds, strict=True))
        pairs.append((sample.mean(trial.measured_seconds), sample.mean(trial.predicted_seconds)))
        times = [f"{format_seconds(real)} ({format_seconds(told)})" for real, told in pairs]
        chunks = chunks_text(trial.chunks) + " in shards" * bool(trial.shards)
        rows.append([chunks, trial.role, format_size(trial.stored_nbytes), *times])
    cells = f"{shape_text(sample.shape)} cells of {measurement.array}"
    reader = sample.model.library if sample.model.is_stock else "Chunkwright"
    served = f", with the requests sent to {measurement.server}" if measurement.server else ""
    title = f"Measured on {cells}, read by {reader}{served} (predictions in brackets)"
    return Section(title, rows if len(sample.queries) > 1 else [row[:-1] for row in rows])


def notes(
    arrays: Sequence[ArrayPlan],
    method: str,
    request: PlanRequest,
    kept: int,
    measurement: Measurement | None,
) -> list[str]:
    """Say how the shape was chosen, and what a reader should know before trusting it."""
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


def _method(method: str, request: PlanRequest) -> str:
    low, high = map(format_size, request.sizes)
    if method == "default":
        return "No reads were given, so the shape favours no axis. Name them for a better one."
    if method == "workload":
        chosen = "Least predicted time" if request.reads or request.appends else "No axis favoured"
        ties = " Of near equals, the best to load whole." * (request.reader == "stock")
        return f"{chosen} among chunks of {low} to {high}, before compression.{ties}"
    if method == "whole":
        return "The data is smaller than the size asked for, so it is one chunk."
    if method == "iterative" and request.method == "auto":
        return f"No even divisors give {low} to {high}, so the iterative method chose the shape."
    return f"The {method} method chose the shape, for a size of {low} to {high}."


def _caveats(lead: ArrayPlan, request: PlanRequest) -> Iterator[str]:
    variable, workload = lead._variable, lead._workload
    spec = variable.spec
    if lead.shards and request.shards is None:
        smallest = format_size(request.storage.file_nbytes)
        yield f"Chunks under {smallest} are too small for a file each, so shards gather them."
    if workload is None:
        return
    if variable.nbytes_of(lead.chunks) < min(workload.file_nbytes, variable.nbytes):
        yield "The chunks are few enough for a file each, which zarr-python reads fastest."
    low, high = request.sizes
    if variable.nbytes_of(workload.shape) < low:
        yield f"{variable.name} is smaller than that, so it is one chunk."
    elif not low <= variable.nbytes_of(lead.chunks) <= high:
        yield f"No shape of {variable.name} has such a size, so this is the nearest."
    if variable.stored and spec.chunks != lead.chunks and request.reads and not request.appends:
        present = workload.as_stored.mean_seconds(spec.chunks)
        if present <= workload.mean_seconds(lead.chunks):
            yield f"As it is stored now, {variable.name} is predicted to read at least as fast."
    for key, length, planned in zip(variable.keys, spec.whole, workload.shape, strict=True):
        if planned != length:
            yield f"Dimension {key} is unlimited, and is planned as if it were {planned:,} long."
    model, now = workload.model, workload.as_stored.model
    reader = model.library if model.is_stock else "Chunkwright"
    place = model.server or _STORAGE_WORDS[request.storage.name]
    if model.calibrated:
        yield f"Times are for {reader} and {place}, calibrated here with the data itself."
    else:
        yield (
            f"Times are typical of {reader}, {place} and two cores. Calibrate for those of this "
            "machine."
        )
    if variable.has_layout and now.library != model.library:
        yield f"The present times are for {now.library}, which reads the present format."


def _verdict(measurement: Measurement, request: PlanRequest) -> str:
    if request.storage.name != "local" and measurement.server is None:
        return "The sample lay on this machine, so its times leave out the waits of that storage."
    seconds = [measurement.sample.mean(trial.measured_seconds) for trial in measurement.trials]
    gain = seconds[0] / min(seconds)
    if gain <= _CLEARLY:
        return "The measurement bears the plan out: no shape tried was clearly faster."
    fastest = measurement.trials[seconds.index(min(seconds))]
    return f"On the sample, {chunks_text(fastest.chunks)} was {gain:.1f} times as fast as the plan."

"""Results as lines of progress, and as the Markdown tables of docs/benchmarks.md."""

from itertools import groupby
from operator import itemgetter
from statistics import geometric_mean

from benchmarks.fields import FIELDS
from benchmarks.harness import OURS


def line(result):
    cells = _cells(result)
    work = cells.pop("Work")
    return f"{work}. " + ". ".join(f"{name}: {text}" for name, text in cells.items() if text)


def markdown(results):
    """A heading for each part, and under it a table for each set of columns."""
    text = []
    for part, of_part in groupby(results, itemgetter("part")):
        tables = {}
        for _, of_row in groupby(of_part, itemgetter("row")):
            of_row = list(of_row)
            on_all_fields = tuple(result["variant"] for result in of_row) == FIELDS
            is_wide = on_all_fields and "seconds" in of_row[0]
            for cells in _by_field(of_row) if is_wide else map(_cells, of_row):
                tables.setdefault(tuple(cells), []).append(cells.values())
        text += ["", f"## {part}"]
        for header, lines in tables.items():
            text += ["", _joined(header), "|---" * len(header) + "|", *map(_joined, lines)]
    return "\n".join(text)


def _joined(cells):
    return f"| {' | '.join(cells)} |"


def _cells(result):
    """One result as one line of a table. The nearest peer comes first."""
    work = result["title"]
    if result["variant"] in FIELDS:
        work += f" ({result['variant']})"
    if "columns" in result:
        return {"Work": work, **result["columns"]}
    seconds, peaks = result["seconds"], result.get("peak_nbytes", {})
    ratios = [
        f"{ratio(seconds[name] / seconds[OURS])} {name}"
        + (f" ({megabytes(peaks[name])})" if name in peaks else "")
        for name in sorted(seconds, key=seconds.get)
        if name != OURS
    ]
    ours = duration(seconds[OURS]) + (f", {megabytes(peaks[OURS])}" if OURS in peaks else "")
    notes = [f"{name}: {show(value)}" for name, value, show in _extras(result)]
    notes += filter(None, [result["note"]])
    return {"Work": work, "Ours": ours, "Ratio": "; ".join(ratios), "Notes": "; ".join(notes)}


def _by_field(results):
    """One row's results on the three fields: a line for each measure, with its geometric mean."""
    work = results[0]["title"]
    for measures in zip(*map(_measures, results), strict=True):
        (name, _, show), values = measures[0], [value for _, value, _ in measures]
        cells = dict(zip(FIELDS, map(show, values), strict=True))
        yield {"Work": work, "Measure": name, **cells, "Mean": show(geometric_mean(values))}
        work = ""


def _measures(result):
    seconds = result["seconds"]
    yield "Our time", seconds[OURS], duration
    for name in seconds:
        if name != OURS:
            yield f"Ratio to {name}", seconds[name] / seconds[OURS], ratio
    yield from _extras(result)
    for name, nbytes in result.get("peak_nbytes", {}).items():
        yield "Our peak" if name == OURS else f"Peak of {name}", nbytes, megabytes


def _extras(result):
    """The share of the codec limit, and the size of our output beside the first peer's."""
    if limit := result.get("limit_seconds"):
        yield "Share of the codec limit", limit / result["seconds"][OURS], "{:.0%}".format
    sizes = dict(result.get("output_nbytes", {}))
    if len(sizes) > 1:
        ours = sizes.pop(OURS)
        name, theirs = next(iter(sizes.items()))
        yield f"Size against {name}", ours / theirs, lambda share: f"{share - 1:+.1%}"


def ratio(value):
    if value < 0.1:
        return f"{value:.2g}x"
    return f"{value:,.0f}x" if value >= 10 else f"{value:.1f}x" if value >= 2 else f"{value:.2f}x"


def duration(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def megabytes(nbytes):
    return f"{nbytes / 1e6:,.0f} MB"

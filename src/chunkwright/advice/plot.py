"""Draw what each candidate shape costs each read."""

import io
import itertools
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkwright.advice.codec_table import CodecTable
from chunkwright.advice.tables import chunks_text, shape_text
from chunkwright.errors import MissingDependencyError, OptionError
from chunkwright.model.messages import file_error, printable
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import format_seconds, format_size
from chunkwright.planning.costs import Workload
from chunkwright.planning.planner import ArrayPlan
from chunkwright.planning.search import candidates
from chunkwright.planning.storage import SizeRange

_KINDS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_MOST_PANELS = 6
_CHOSEN = {"marker": "*", "s": 340, "color": "#d1300f"}
_PRESENT = {"marker": "s", "s": 90, "color": "#111111"}
_CHOSEN_BAR = "#d1300f", "chosen; every reader has it"
_STOCK = "#3b6ea5", "every reader has it"
_PLUGIN = "#bbbbbb", "some readers lack it"


class _Mark(NamedTuple):
    label: str
    figures: Sequence[float]
    style: dict[str, Any]


def check_picture(path: str | os.PathLike[str]) -> str:
    """Check that `path` can be drawn before any measuring, and give the kind of picture."""
    name = os.fsdecode(path)
    kind = os.path.splitext(name)[1][1:].casefold()
    if kind not in _KINDS:
        raise OptionError(
            f"cannot draw into {name!r}. Give a name that ends in .png, .svg or .pdf."
        )
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise MissingDependencyError(
            "a plot needs matplotlib. Install it with: pip install 'chunkwright[plot]'"
        ) from None
    return kind


def draw(
    array: ArrayPlan | None,
    sizes: SizeRange,
    path: str | os.PathLike[str],
    codecs: CodecTable | None = None,
) -> None:
    """Save a picture of what each shape within `sizes` costs each read, and each codec gives."""
    from matplotlib.figure import Figure

    parts: list[tuple[tuple[float, float], Callable[[Any], None]]] = []
    if array is not None:
        parts.append((_inches(array), partial(_draw_shapes, array=array, sizes=sizes)))
    if codecs is not None:
        parts.append(((9, 1.6 + 0.28 * len(codecs.trials)), partial(_draw_codecs, table=codecs)))
    widths, heights = zip(*(inches for inches, _ in parts), strict=True)
    figure = Figure(figsize=(max(widths), sum(heights)), layout="constrained")
    strips = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
    for strip, (_, fill) in zip(strips.flat, parts, strict=True):
        fill(strip)
    picture = io.BytesIO()
    figure.savefig(picture, format=check_picture(path), dpi=130)
    try:
        with open(os.path.expanduser(path), "wb") as file:
            file.write(picture.getbuffer())
    except OSError as error:
        raise file_error(error, f"write {os.fsdecode(path)!r}") from None


def _draw_codecs(figure: Any, table: CodecTable) -> None:
    """Bars for the size and the two speeds, with a row for each codec."""
    from matplotlib.patches import Patch

    trials = table.trials
    names = [
        each.compression + (f" ({', '.join(each.chosen_by)})" if each.chosen_by else "")
        for each in trials
    ]
    kinds = [
        _CHOSEN_BAR if each.chosen_by else _STOCK if each.stock else _PLUGIN for each in trials
    ]
    panels: dict[str, tuple[Sequence[float], str]] = {
        "size": ([each.stored_nbytes for each in trials], ""),
        "write speed, one core": ([each.write_rate for each in trials], "/s"),
        "read speed, one core": ([each.read_rate for each in trials], "/s"),
    }
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, (figures, per)) in zip(row, panels.items(), strict=True):
        # Values that are only copied would dwarf the rest, so that one bar is cut short.
        longest = max(x for x, t in zip(figures, trials, strict=True) if t.compression != "none")
        lengths = [min(each, 1.3 * longest) if per else each for each in figures]
        bars = axes.barh(names, lengths, color=[color for color, _ in kinds])
        axes.bar_label(bars, [format_size(each) + per for each in figures], padding=3, fontsize=8)
        axes.set(title=title, xticks=[], xlim=(0, 1.45 * max(lengths)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    row[0].invert_yaxis()
    handles = [Patch(color=color, label=label) for color, label in dict.fromkeys(kinds)]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    title = f"{table.array}: codecs, in chunks of {shape_text(table.chunks)}"
    figure.suptitle(printable(title), parse_math=False)


def _arrangement(array: ArrayPlan) -> tuple[list[tuple[int, int]], int, int]:
    """The pair of figures that each panel compares, and the rows and columns of panels."""
    assert array._workload is not None
    count = len(array._workload.queries)
    pairs = list(itertools.combinations(range(count), 2))[:_MOST_PANELS] or [(1, 0)]
    columns = min(len(pairs), 3)
    return pairs, -(-len(pairs) // columns), columns


def _inches(array: ArrayPlan) -> tuple[float, float]:
    pairs, rows, columns = _arrangement(array)
    return (7.6, 5.6) if len(pairs) == 1 else (4.6 * columns + 1, 4.2 * rows + 1)


def _draw_shapes(figure: Any, array: ArrayPlan, sizes: SizeRange) -> None:
    """A panel for each pair of queries; for a single query, its time against the chunk's size."""
    from matplotlib.colors import LogNorm
    from matplotlib.lines import Line2D

    variable, spec, workload = array._variable, array._variable.spec, array._workload
    assert workload is not None
    count = len(workload.queries)
    labels = [f"predicted time to {printable(query.label)}" for query in workload.queries]
    labels.append("chunk size")
    pairs, rows, columns = _arrangement(array)
    cloud = [_figures(workload, chunks) for chunks in (array.chunks, *candidates(workload, sizes))]
    points = np.array(sorted(cloud, key=lambda row: -row[-1]), np.float64)
    marks = [_Mark(f"chosen: {shape_text(array.chunks)}", cloud[0], _CHOSEN)]
    if variable.has_layout:
        present = _figures(workload.as_stored, spec.chunks, spec.whole)
        marks.insert(0, _Mark(f"present: {chunks_text(spec.chunks)}", present, _PRESENT))
    norm = LogNorm(points[:, -1].min(), points[:, -1].max() * 1.01)
    for place, pair in enumerate(pairs):
        axes = figure.add_subplot(rows, columns, place + 1, xscale="log", yscale="log")
        dots = _panel(axes, points, marks, pair, norm)
        for axis, column in zip((axes.xaxis, axes.yaxis), pair, strict=True):
            _label(axis, labels[column], format_size if column == count else format_seconds)
    if count > 1:
        _label(figure.colorbar(dots, ax=figure.axes, aspect=30).ax.yaxis, labels[-1], format_size)
    handles, names = figure.axes[0].get_legend_handles_labels()
    handles[0] = Line2D([], [], marker="o", markersize=4, color="0.5", linestyle="")
    figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False)
    title = f"{variable.name}: {shape_text(spec.shape, spec.dims)}"
    figure.suptitle(printable(title), parse_math=False)


def _figures(workload: Workload, chunks: Shape | None, whole: Shape = ()) -> list[float]:
    """The seconds of each query, and then the bytes in a chunk, or in a contiguous `whole`."""
    return [*workload.times(chunks), math.prod(chunks or whole) * workload.itemsize]


def _panel(
    axes: Any, points: Values, marks: Sequence[_Mark], pair: tuple[int, int], norm: Any
) -> Any:
    x, y = points[:, pair[0]], points[:, pair[1]]
    cloud = axes.scatter(
        x, y, c=points[:, -1], norm=norm, s=11, alpha=0.6, linewidths=0, label="candidate shapes"
    )
    cloud.set_rasterized(True)
    if pair[0] < pair[1]:
        order = np.lexsort((y, x))
        front = order[y[order] <= np.minimum.accumulate(y[order])]
        axes.plot(x[front], y[front], color="0.35", linewidth=1, label="none is better at both")
    for label, figures, style in marks:
        spot = figures[pair[0]], figures[pair[1]]
        axes.scatter(*spot, label=label, edgecolors="white", zorder=3, **style)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    return cloud


def _label(axis: Any, text: str, unit: Any) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    axis.set_label_text(text, parse_math=False)
    axis.set_major_locator(LogLocator(subs=(1.0,) if high > 100 * low else (1.0, 2.0, 5.0)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: unit(value)))
    axis.set_minor_formatter(NullFormatter())

"""Plots in a shared style, drawn without pyplot to avoid windows, backends and global state."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tmlc_dist.support.spreadsheet import write_csv

type ChartData = Sequence[Mapping[str, Any]]
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#8a94a0"
COLOURS = [BLUE, RED, GREEN, ORANGE, "#cc79a7", "#56b4e9", "#222222", GREY]
MAX_LABELLED_TICKS = 24  # more tick labels are illegible
NARROW_WIDTH = 4.8  # inches
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tmlc",
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a label may contain dollar signs
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
    "lines.markersize": 4,
}


@dataclass(frozen=True)
class Chart:
    """A grid of panels, each drawn by a function of its axes. Rendering is lazy."""

    caption: str
    panels: Sequence[Callable[[Axes], object]]
    data: ChartData  # the plotted values, as CSV rows
    name: str = ""  # file stem in `plots/`; if empty, the chart is only embedded in the page
    columns: int = 1
    legend: bool = False  # whether the panels share one legend
    size: tuple[float, float] | None = None  # in inches
    margins: dict[str, float] | None = None  # None uses constrained layout, which doubles the rendering time

    @property
    def narrow(self) -> bool:
        """Whether two such charts fit in a row on a wide screen, and one on a phone."""
        return self.size is not None and self.size[0] <= NARROW_WIDTH

    def render_image(self, file_format: str) -> bytes:
        row_count, buffer = math.ceil(len(self.panels) / self.columns), io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser renders the text with its fallback fonts
            size = self.size or (10, row_count * (3.4 if self.columns < 3 else 2.7) + 0.6 * self.legend)
            figure = Figure(size, layout=None if self.margins else "constrained")
            figure.subplotpars.update(**self.margins or {})
            for position, draw in enumerate(self.panels, 1):
                draw(figure.add_subplot(row_count, self.columns, position))
            if self.legend:
                pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
                handles = {label: handle for pair in pairs for handle, label in pair}
                figure.legend(handles.values(), handles, loc="outside lower center", ncols=6)
            metadata: Any = dict.fromkeys(("Creator", "Date", "Format", "Type")) if file_format == "svg" else None
            figure.savefig(buffer, format=file_format, dpi=110, metadata=metadata)
        return buffer.getvalue()

    @cached_property
    def svg(self) -> str:
        """The SVG element, for both the page and a standalone file."""
        text = self.render_image("svg").decode()
        return text[text.index("<svg") :]

    def write_data(self, location: str) -> None:
        write_csv(location, list(self.data[0]) if self.data else [], self.data)


def make_chart(
    name: str, caption: str, draw: Callable[[ChartData, Axes], object], data: ChartData, height: float = 3.5
) -> Chart:
    """Return a chart with one narrow panel, drawn from the `data` that is saved as its CSV file."""
    margins = {"left": 0.15, "right": 0.96, "top": 1 - 0.3 / height, "bottom": 0.55 / height}
    return Chart(caption, [partial(draw, data)], data, name, size=(NARROW_WIDTH, height), margins=margins)


def _expand_margin(axes: Axes, side: str, inches: float) -> None:
    """Widen the "left" or "bottom" margin to `inches`, unless a layout engine sets the margins."""
    figure: Any = axes.figure
    if figure.get_layout_engine() is None:
        fraction = inches / (figure.get_figwidth() if side == "left" else figure.get_figheight())
        figure.subplots_adjust(**{side: max(fraction, getattr(figure.subplotpars, side))})


def truncate_label(name: object, length: int = 12) -> str:
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= length else f"{text[: length - 1]}…"


def truncate_labels(names: Sequence[object], length: int = 12) -> list[str]:
    """Truncate `names` to `length`. If they collide, drop their common prefix, and then number them."""
    texts = list(map(str, names))
    prefix_length = len(commonprefix(texts))  # noqa: RUF071
    suffixes = [f"…{text[prefix_length:]}" for text in texts] if prefix_length else texts
    for option in (texts, suffixes, [f"{number}. {text}" for number, text in enumerate(suffixes, 1)]):
        if len(set(truncated := [truncate_label(text, length) for text in option])) == len(truncated):
            break
    return truncated


def format_percent_axes(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 6) + 0.0:g}%".replace("-", "−"))


def set_log_scale(axes: Axes, axis_name: str, max_value: float) -> None:
    """Use plain numbers as tick labels, since matplotlib's need math text, which is disabled."""
    ticks = [10**power for power in range(int(math.log10(max_value)) + 1)]
    if len(ticks) < 4:
        ticks = [tick * step for tick in ticks for step in (1, 2, 5) if tick * step <= max_value]
    axes.set(**{f"{axis_name}scale": "log", f"{axis_name}lim": (0.7, 1.4 * max_value)})
    axes.minorticks_off()
    getattr(axes, f"{axis_name}axis").set_ticks(ticks, [f"{tick:,}" for tick in ticks])


def set_x_labels(axes: Axes, names: Sequence[object], length: int = 14) -> None:
    """Label the positions 1, 2, … of the x axis."""
    texts = truncate_labels(names, length)
    is_crowded = len(texts) * (max(map(len, texts)) + 1) > 42
    rotation: dict[str, Any] = (
        {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "size": 8} if is_crowded else {}
    )
    axes.set_xticks(range(1, len(texts) + 1), texts, **rotation)
    if is_crowded:
        _expand_margin(axes, "bottom", 0.25 + 0.05 * max(map(len, texts)))


def set_y_labels(axes: Axes, names: Sequence[object]) -> None:
    """Label the positions 0, 1, … of the y axis, from the top."""
    texts = truncate_labels(names, 22)
    axes.set_yticks(range(len(names)), texts, size=9)
    _expand_margin(axes, "left", 0.15 + 0.085 * max(map(len, texts)))
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(False, axis="y")


def draw_intervals(axes: Axes, rows: ChartData, label_key: str, value_key: str, label: str | None = None) -> None:
    """Draw, for each row, a point at `value_key` and a line from "low" to "high"."""
    positions = range(len(rows))
    axes.hlines(positions, [row["low"] for row in rows], [row["high"] for row in rows], BLUE, alpha=0.5, linewidth=2)
    axes.plot([row[value_key] for row in rows], positions, "o", color=BLUE, markersize=6, label=label)
    set_y_labels(axes, [row[label_key] for row in rows])


def add_bottom_legend(axes: Axes, column_count: int) -> None:
    if entry_count := len(axes.get_legend_handles_labels()[0]):
        _expand_margin(axes, "bottom", 0.6 + 0.19 * math.ceil(entry_count / column_count))
        axes.figure.legend(
            loc="lower center", ncols=column_count, fontsize=9, borderpad=0, columnspacing=1, handletextpad=0.3
        )


def draw_bars(axes: Axes, heights: Sequence[float] | np.ndarray, colour: str, label: str) -> None:
    """Draw bars at x = 1, 2, … as one step patch, whose cost does not grow with the number of bars."""
    values, edges = np.asarray(heights, float), np.arange(len(heights) + 1) + 0.5
    if len(values) <= MAX_LABELLED_TICKS:
        values, edges = np.column_stack([values, 0 * values]).ravel()[:-1], (edges[:-1, None] + [0.1, 0.9]).ravel()
    axes.stairs(values, edges, fill=True, color=colour, label=label)
    axes.grid(False, axis="x")


def get_line_style(index: int) -> dict[str, Any]:
    cycle, colour_index = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour_index], "marker": "os^D"[cycle % 4], "linestyle": ("-", "--", ":")[cycle % 3]}

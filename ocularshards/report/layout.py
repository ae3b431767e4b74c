"""Figures of a paper's widths, laid out in inches. A layout engine would draw each figure once more."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from ocularshards.report.formats import printable

COLUMN, PAGE = 3.4, 7.0
_SMALL, _TITLE = 7, 8
STYLE: Any = {
    # Names are text, never mathematics; and publishers refuse Type 3 fonts.
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "font.size": 8,
    "axes.titlesize": _TITLE,
    # With a fixed place, a title needs no measuring of all that is below it.
    "axes.titley": 1.0,
    "axes.titlepad": 4,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.labelsize": _SMALL,
    "ytick.labelsize": _SMALL,
    "grid.color": "0.88",
    "grid.linewidth": 0.4,
    "legend.fontsize": _SMALL,
    "legend.frameon": False,
    "legend.labelspacing": 0.3,
    "legend.handlelength": 3,
    "legend.columnspacing": 1.2,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
}
# Okabe and Ito's colours, which the colour-blind tell apart. In black and white, the dashes and markers do.
_LOOKS: list[dict[str, Any]] = [
    {"color": "#0072b2", "linestyle": "-", "marker": "o"},
    {"color": "#d55e00", "linestyle": (0, (4, 1.5)), "marker": "s"},
    {"color": "#009e73", "linestyle": (0, (1, 1)), "marker": "^"},
    {"color": "#cc79a7", "linestyle": (0, (5, 1.2, 1, 1.2)), "marker": "D"},
    {"color": "#e69f00", "linestyle": (0, (2, 2)), "marker": "v"},
    {"color": "#222222", "linestyle": (0, (4, 1, 1, 1, 1, 1)), "marker": "x"},
]
# So many models get a look and a name. The rest of a sweep is grey.
NAMED = len(_LOOKS)
# In inches: the margins of a panel, a line of text, and a legend's handle with the space around it.
_LEFT, _RIGHT, _BELOW, LINE, _HANDLE = 0.52, 0.14, 0.42, 0.135, 0.5

Legend = dict[str, Artist]


def look(place: int) -> dict[str, Any]:
    """Return the style of the curve of the model at this place in the ranking. The better lies on top."""
    if place >= NAMED:
        return {"color": "0.72", "linewidth": 0.5, "zorder": 1.9}
    return _LOOKS[place] | {"zorder": 3 - place / NAMED}


def text_width(text: str, size: float = _SMALL) -> float:
    """Return the width of the longest line, in inches."""
    font = FontProperties(size=size)
    widths = [text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n")]
    return max(widths) / 72


def wrapped(text: str, inches: float, size: float = _SMALL) -> str:
    lines = text = printable(text)
    characters = len(text)
    while characters > 1 and (width := text_width(lines, size)) > inches:
        characters = max(1, min(characters - 1, int(characters * inches / width) + 2))
        lines = textwrap.fill(text, characters)
    return lines


class Sheet:
    """A figure of equal panels, a column wide for one and a page wide for more. Draw, add legends, then `finish`.

    Args:
        title: Of the whole.
        panel_titles: One for each panel. That of a single panel may be empty.
        height: Of a panel's axes.
        left: The room for the labels on its left.
    """

    def __init__(self, title: str, panel_titles: Sequence[str], height: float, left: float = _LEFT):
        count = len(panel_titles)
        self._columns = 2 if count == 4 else min(count, 3)
        self._width = COLUMN if count == 1 else PAGE
        self._cell, self._height, self._left = self._width / self._columns, height, left
        self._title = wrapped(title, self._width - 0.1, _TITLE)
        self._panel_titles = [wrapped(each, self._cell - left - _RIGHT, _TITLE) for each in panel_titles]
        self._figure = Figure()
        self.panels = [self._figure.add_axes((0, 0, 1, 1)) for _ in panel_titles]
        self._legends: dict[Axes | None, tuple[Legend, int]] = {}

    def legend(self, entries: Legend, panel: Axes | None = None) -> None:
        """Add a legend below a panel, or below them all. There it hides no curve."""
        room = (self._cell if panel else self._width) - 0.1
        # The space keeps a name that starts with an underscore from being left out.
        entries = {textwrap.indent(wrapped(label, room - _HANDLE), " "): artist for label, artist in entries.items()}
        if entries:
            columns = int(room / (_HANDLE + max(map(text_width, entries))))
            self._legends[panel] = entries, max(1, min(columns, len(entries)))

    def finish(self) -> Figure:
        above = 0.1 + LINE * max(_lines(title) for title in self._panel_titles)
        below = _BELOW + max(self._legend_height(panel) for panel in self.panels)
        top, row_height = 0.04 + LINE * _lines(self._title), above + self._height + below
        rows = -(-len(self.panels) // self._columns)
        height = top + rows * row_height + self._legend_height(None)
        self._figure.set_size_inches(self._width, height)

        def place(x: float, from_top: float) -> tuple[float, float]:
            return x / self._width, 1 - from_top / height

        self._figure.text(*place(self._width / 2, 0.04), self._title, ha="center", va="top", size=_TITLE)
        size = (self._cell - self._left - _RIGHT) / self._width, self._height / height
        for number, axes in enumerate(self.panels):
            row, column = divmod(number, self._columns)
            left, bottom = column * self._cell, top + row * row_height + above + self._height
            axes.set_position((*place(left + self._left, bottom), *size))
            axes.set_title(self._panel_titles[number])
            # With a fixed place, a label needs no measuring of the ticks.
            axes.xaxis.set_label_coords(0.5, -0.23 / self._height)
            axes.yaxis.set_label_coords(-0.36 / (size[0] * self._width), 0.5)
            self._draw_legend(axes, place(left + self._cell / 2, bottom + _BELOW))
        self._draw_legend(None, place(self._width / 2, top + rows * row_height))
        return self._figure

    def _legend_height(self, panel: Axes | None) -> float:
        if panel not in self._legends:
            return 0
        entries, columns = self._legends[panel]
        longest = sorted(map(_lines, entries), reverse=True)[: -(-len(entries) // columns)]
        return 0.05 + LINE * sum(longest)

    def _draw_legend(self, panel: Axes | None, top: tuple[float, float]) -> None:
        if panel in self._legends:
            entries, columns = self._legends[panel]
            self._figure.legend(entries.values(), entries, loc="upper center", bbox_to_anchor=top, ncols=columns)


def _lines(text: str) -> int:
    return len(text.splitlines())


# In inches.
_LONGEST_LABEL = 1.6


class Dot(NamedTuple):
    row: str
    value: float
    interval: Sequence[float] | None
    series: str = ""


def dots(title: str, axis: str, points: Sequence[Dot], series: Sequence[str] = ("",)) -> Figure:
    """Draw `points` in rows from the top. Each of `series` has its own look, and a legend names them if several."""
    labels = {dot.row: wrapped(dot.row, _LONGEST_LABEL) for dot in points}
    stacks = {row: [dot for dot in points if dot.row == row] for row in labels}
    # In lines of text.
    heights = np.array(
        [0.3 + max(label.count("\n") + 1, 0.6 * len(stacks[row]) + 0.4) for row, label in labels.items()]
    )
    middles = dict(zip(labels, heights.cumsum() - heights / 2, strict=True))
    left = 0.16 + max(map(text_width, labels.values()))
    sheet, legend = Sheet(title, [""], max(0.5, LINE * heights.sum()), left), Legend()
    (axes,) = sheet.panels
    for place, name in enumerate(series):
        own = [dot for dot in points if dot.series == name]
        ys = [middles[dot.row] + 0.6 * (stacks[dot.row].index(dot) - (len(stacks[dot.row]) - 1) / 2) for dot in own]
        style: dict[str, Any] = look(place) | {"linestyle": ""}
        (legend[name],) = axes.plot([dot.value for dot in own], ys, **style)
        if bars := [(y, *dot.interval) for y, dot in zip(ys, own, strict=True) if dot.interval]:
            rows, lows, highs = np.transpose(bars)
            xs = np.column_stack([lows, highs, np.full(len(bars), np.nan)]).ravel()
            axes.plot(xs, np.repeat(rows, 3), color=look(place)["color"], linewidth=0.7, marker="|", markersize=3)
    axes.set_yticks(list(middles.values()), list(labels.values()))
    axes.tick_params("y", length=0)
    axes.set(xlabel=axis, ylim=(heights.sum(), 0))
    axes.locator_params("x", nbins=5)
    axes.grid(axis="x")
    if len(series) > 1:
        sheet.legend(legend)
    return sheet.finish()

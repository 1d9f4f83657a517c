"""One table, written as HTML, Markdown or LaTeX. Cells are plain text in all three."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the \\ that ends a row, a bracket or a star would be read as its option
    "*": "{*}",
    "±": r"$\pm$",
    "σ": r"$\sigma$",
    "–": "--",
}


@dataclass(frozen=True)
class Cell:
    text: str
    strong: bool = False
    shade: float = 0.0  # background intensity from 0 to 1, in HTML only


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    labels: int = 1  # number of leading columns that are left-aligned labels
    folded: bool = False  # whether HTML shows it collapsed

    @property
    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    def to_text(self) -> str:
        """Return aligned columns for a terminal or log. Bars separate them, as Ray's dashboard collapses spaces."""
        lines = [self.header, *([f"**{c.text}**" if c.strong else c.text for c in row] for row in self.cells)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = (" | ".join(text.rjust(width) for text, width in zip(line, widths, strict=True)) for line in lines)
        return "\n".join([self.caption, *padded])

    def to_markdown(self) -> str:
        def escape_text(raw: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(raw.split()))

        lines = [
            [escape_text(name) for name in self.header],
            ["---" if column < self.labels else "--:" for column in range(len(self.header))],
            *(
                [f"**{escape_text(cell.text)}**" if cell.strong else escape_text(cell.text) for cell in row]
                for row in self.cells
            ),
        ]
        return f"{escape_text(self.caption)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def to_latex(self) -> str:
        """The result requires the booktabs package."""

        def escape_text(raw: str) -> str:
            return " ".join(raw.split()).translate(str.maketrans(_LATEX_ESCAPES))

        def format_row(cells: Iterable[Cell]) -> str:
            return (
                " & ".join(rf"\textbf{{{escape_text(c.text)}}}" if c.strong else escape_text(c.text) for c in cells)
                + r" \\"
            )

        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = [r"\begin{table*}", r"\centering", rf"\caption{{{escape_text(self.caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", format_row(map(Cell, self.header)), r"\midrule"]
        lines += [*map(format_row, self.cells), r"\bottomrule", r"\end{tabular}", r"\end{table*}"]
        return "\n".join(lines) + "\n"


def format_mean_std(values: Iterable[float | None], scale: float = 100, digits: int = 2) -> str:
    """Format the mean ± sample standard deviation of the `values` that are not None."""
    scaled = [scale * value for value in values if value is not None]
    if not scaled:
        return "–"
    deviation = f" ± {statistics.stdev(scaled):.{digits}f}" if len(scaled) > 1 else ""
    return f"{statistics.fmean(scaled):.{digits}f}{deviation}"

"""A report as sections of text, tiles, tables and charts, written to one HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from tmlc_dist.report.charts import Chart
from tmlc_dist.report.tables import Table
from tmlc_dist.support import storage

REPORT_FILE, PLOTS_DIRECTORY = "report.html", "plots"
TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


@dataclass(frozen=True)
class Tiles:
    """Summary figures, each a (value, name, remark) tuple."""

    items: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class WarningBlock:
    text: str


@dataclass(frozen=True)
class Gallery:
    """Samples, each as its JPEG images in base64, a title and a remark."""

    caption: str
    samples: Sequence[tuple[Sequence[str], str, str]]


Block = str | WarningBlock | Tiles | Table | Chart | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    folded: bool = False


def write_page(directory: str, title: str, subtitle: str, sections: Sequence[Section], live: bool = False) -> None:
    """Write the page, and each named chart as SVG and CSV. If `live`, write only the page, which auto-refreshes."""
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, Chart) and block.name and not live:
            storage.write_bytes(f"{directory}/{PLOTS_DIRECTORY}/{block.name}.svg", block.svg.encode(errors="replace"))
            block.write_data(f"{directory}/{PLOTS_DIRECTORY}/{block.name}.csv")
    html = TEMPLATES.get_template("page.html").render(title=title, subtitle=subtitle, sections=sections, live=live)
    storage.write_bytes(f"{directory}/{REPORT_FILE}", html.encode(errors="replace"))

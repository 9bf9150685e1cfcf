"""The pieces of a page. A `str` is text, and is escaped; only `Html` is markup."""

import html
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rlstash.cli import output
from rlstash.errors import import_extra

INCHES = 10.4  # the width of a chart that fills the page
CONFIG_WIDTH = 300  # characters of a value
COLOURS = ["#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed", "#0891b2", "#be185d", "#4d7c0f"]

# Within a page, a chart needs no namespace, and its groups' ids would repeat those of other charts.
_NAMESPACES_AND_GROUP_IDS = re.compile(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"')

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: #f8fafc; margin: 0 auto; padding: 24px;
  max-width: 1100px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 0 } h2 { font-size: 18px; margin: 0 0 8px } h3 { font-size: 15px; margin: 8px 0 0 }
p { color: #596579; margin: 4px 0 10px }
section { background: white; border: 1px solid #e2e8f0; border-radius: 8px; padding: 16px 20px; margin: 16px 0 }
svg, img { width: 100%; height: auto; display: block } svg text { font-family: inherit !important }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: 8px 24px }
.scroll { overflow: auto; max-height: 520px } .scroll.tall { max-height: none }
table { border-collapse: separate; border-spacing: 0; font-variant-numeric: tabular-nums; width: 100% }
th, td { padding: 4px 12px 4px 0; text-align: left; border-bottom: 1px solid #eef2f6; overflow-wrap: break-word }
thead th { position: sticky; top: 0; background: white; color: #596579; font-weight: 600 }
.number + td:not(.number), .number + th:not(.number) { padding-left: 16px }
td { max-width: 480px } .number { text-align: right; white-space: nowrap }
.wide td, .wide th { white-space: nowrap; max-width: none }
.bar { display: block; height: 10px; min-width: 1px; border-radius: 2px; background: #2563eb }
td:has(.bar) { width: 35% }
.key { margin-right: 16px; display: inline-block } .key b { margin-right: 5px }
.heat { width: auto; font-size: 12px } .heat th { border: 0; font-weight: 400; padding: 4px 8px; color: inherit }
.heat td { border: 1px solid white; padding: 0; min-width: 38px; height: 28px; text-align: center }
.heat.dense td { min-width: 12px; height: 14px } .heat.dense th { padding: 0 3px; font-size: 10px; line-height: 1 }
.heat th div { white-space: nowrap; overflow: hidden; text-overflow: ellipsis; max-inline-size: 180px }
.heat thead th { vertical-align: bottom; position: static } .heat tbody th { text-align: right }
.heat thead div { writing-mode: vertical-rl; rotate: 180deg; margin: auto }
.line { white-space: nowrap; display: flex; align-items: center; height: 22px }
.line small { color: #596579; margin-left: 10px } .line b { position: relative; font-weight: 400; margin-right: 8px }
.line i { font: 19px/22px monospace; white-space: pre; color: #94a3b8 }
.up::before, .down::after { content: ""; position: absolute; left: calc(50% - 1px); height: 7px;
  border-left: 1.5px solid }
.up::before { top: 0 } .down::after { bottom: 0 }
"""


class Html(str):
    """Markup that was built here."""


def escape(value: object) -> Html:
    return value if isinstance(value, Html) else Html(html.escape(output.text(value)))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An empty attribute is left out, and `class_` stands for `class`."""
    opening = name
    for key, value in attributes.items():
        if value:
            opening += f' {key.rstrip("_")}="{escape(value)}"'
    content = "".join(map(escape, children))
    return Html(f"<{opening}>{content}</{name}>")


def section(title: str, note: str, *children: object) -> Html:
    return tag("section", tag("h2", title), tag("p", note) if note else "", *children)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> Html:
    flush_left = {index % len(header) for index in left}

    def line(cell_tag: str, values: Sequence[object]) -> Html:
        cells = []
        for column, value in enumerate(values):
            cells.append(tag(cell_tag, value, class_="" if column in flush_left else "number"))
        return tag("tr", *cells)

    head = tag("thead", line("th", header))
    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", head, body), class_="scroll")


def bar(share: float) -> Html:
    return tag("span", class_="bar", style=f"width:{100 * share:.1f}%")


def legend(keys: Iterable[tuple[str, str, str]]) -> Html:
    """Each key is (symbol, colour, label). Users' names never go into a chart, where `$` and `_` mean something."""
    spans = []
    for symbol, colour, label in keys:
        spans.append(tag("span", tag("b", symbol, style=f"color:{colour}"), label, class_="key"))
    return tag("p", *spans)


def axes(width: float, height: float) -> Any:
    figure = import_extra("matplotlib.figure", "report").Figure((width, height), layout="constrained")
    chart = figure.subplots()
    chart.spines[["top", "right"]].set_visible(False)
    chart.spines[["left", "bottom"]].set_color("#cbd5e1")
    chart.tick_params(color="#cbd5e1", labelcolor="#596579", labelsize=9)
    chart.grid(color="#eef2f6")
    chart.set_axisbelow(True)
    return chart


def count_along_x(chart: Any) -> None:
    chart.locator_params("x", nbins=6, integer=True, min_n_ticks=1)
    chart.xaxis.set_major_formatter("{x:,.0f}")


def svg(chart: Any, xlabel: str, ylabel: str = "") -> Html:
    chart.set_xlabel(xlabel, color="#596579", size=9)
    chart.set_ylabel(ylabel, color="#596579", size=9)
    stream = io.StringIO()
    with import_extra("matplotlib", "report").rc_context({"svg.fonttype": "none", "svg.image_inline": True}):
        chart.figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    file = stream.getvalue()
    element = file[file.index("<svg") :]
    return Html(_NAMESPACES_AND_GROUP_IDS.sub("", element))


def document(location: str, summary: str, *sections: object) -> str:
    name = re.split(r"[/\\]", location.rstrip("/\\"))[-1]
    title = tag("title", f"{name} - rlstash")
    body = tag("body", tag("h1", name), tag("p", f"{location}: {summary}"), *sections)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; "
        'img-src data:"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,">{title}<style>{_STYLE}</style></head>'
        f"{body}</html>\n"
    )

"""The page: live from a coordinator, or as a report with everything inside."""

import base64
import json
import zlib
from functools import cache
from importlib.resources import files
from typing import Any

_SCRIPTS = ("dom.js", "panels.js", "plots.js", "run_plots.js", "diff_plot.js", "page.js")
_PLOTTED = ("plots", "bars", "ratios")


def plotly_script() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _page(before: str = "", after: str = "") -> str:
    head, _, tail = _read("page.html").replace("/* page.css */", _read("page.css")).partition("<!-- scripts -->")
    return head + before + "".join(f"<script>{_read(name)}</script>" for name in _SCRIPTS) + after + tail


def live_page() -> str:
    return _page()


def report_page(view: dict[str, Any]) -> str:
    """Plotly comes last, so the text shows before it is read, and only where something is plotted."""
    # With no "<" in it, no name can end the element that holds the data.
    data = json.dumps(view, separators=(",", ":")).replace("<", "\\u003c")
    has_plots = any(each.get(name) for each in (view, *view.get("inner", {}).values()) for name in _PLOTTED)
    plotly = f'<script id="plotly" type="text/plain">{_packed_plotly()}</script>' if has_plots else ""
    return _page(f'<script id="report" type="application/json">{data}</script>', plotly)


def packed(data: bytes) -> str:
    """As the page's `unpacked` reads it."""
    return base64.b64encode(zlib.compress(data, 1)).decode()


@cache
def _packed_plotly() -> str:
    return packed(plotly_script().encode())

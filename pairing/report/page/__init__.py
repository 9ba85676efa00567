"""The page: live from a coordinator, or as a report with everything inside."""

import json
from importlib.resources import files
from typing import Any

_SCRIPTS = ("dom.js", "panels.js", "plots.js", "run_plots.js", "diff_plot.js", "page.js")


def plotly_script() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _page(scripts: str) -> str:
    head, _, tail = _read("page.html").replace("/* page.css */", _read("page.css")).partition("<!-- scripts -->")
    return head + scripts + "".join(f"<script>{_read(name)}</script>" for name in _SCRIPTS) + tail


def live_page() -> str:
    return _page('<script src="plotly.js"></script>')


def report_page(view: dict[str, Any]) -> str:
    # With no "<" in it, no name can end the element that holds the data.
    data = json.dumps(view, separators=(",", ":")).replace("<", "\\u003c")
    return _page(f'<script id="report" type="application/json">{data}</script><script>{plotly_script()}</script>')

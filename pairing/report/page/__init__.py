"""The page: live from a coordinator, or as a report with everything inside."""

import json
from importlib.resources import files
from itertools import product

from pairing.report.status import Liveness
from pairing.report.view import view_of
from pairing.store.state import RunState


def plotly_script() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")


def _page(scripts: str) -> str:
    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    head, _, tail = page.replace("/* page.css */", style).partition("<!-- scripts -->")
    return f"{head}{scripts}<script>{script}</script>{tail}"


def live_page() -> str:
    return _page('<script src="plotly.js"></script>')


def report_page(state: RunState, liveness: Liveness) -> str:
    ranks, phases = ({None, *(key[part] for key in state.series.heat)} for part in (0, 1))
    heat_maps = {
        f"{'' if rank is None else rank}/{phase or ''}": state.series.heat_map(rank, phase)  # type: ignore[arg-type]
        for rank, phase in product(ranks, phases)
    }
    # With no "<" in it, no name can end the element that holds the data.
    data = json.dumps(view_of(state, liveness) | {"heat_maps": heat_maps}, separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    return _page(f'<script id="report" type="application/json">{data}</script><script>{plotly_script()}</script>')

"""The mark on a faulty node, which the fleet hooks under deploy/ read. Only an operator removes it."""

import os
import time
from pathlib import Path

import structlog

log = structlog.get_logger()


def mark_faulty(headline: str) -> None:
    folder = Path(os.environ.get("PAIRING_STATE_DIR", "/var/lib/pairing"))
    if not folder.is_dir():  # The hooks are not installed on this node.
        return
    try:
        with (folder / "faulty").open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%dT%H:%MZ', time.gmtime())} {' '.join(headline.split())}\n")
    except OSError as error:
        log.warning("cannot mark this node as faulty", folder=str(folder), why=error.strerror)

"""Where options come from besides flags: TOML files, and the soak preset."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.config.options import explain
from pairing.errors import UsageError, file_errors

_REPEATABLE = ("inject", "allow", "guard", "round", "round_type")
_SOAK = {"mode": "param-sync", "duration": "1h"}


def read_toml(path: Path, what: str, sections: tuple[str, ...] = ()) -> dict[str, Any]:
    """A TOML file's keys in the models' spelling. A title table such as `[job]` may hold them."""
    try:
        with file_errors(what):
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{what}: not valid TOML: {error}") from error

    def respelled(keys: dict[str, Any]) -> dict[str, Any]:
        return {
            key.lower().replace("-", "_"): respelled(value) if isinstance(value, dict) else value
            for key, value in keys.items()
        }

    table = respelled(table)
    if len(table) == 1 and not table.keys() & sections and isinstance(inner := next(iter(table.values())), dict):
        return inner
    return table


def with_config(
    flags: dict[str, Any], config: Path | None, default_preset: str | None = None, is_sweep: bool = False
) -> Comparison:
    """The flags that were given, over a TOML file, over a preset. It is a `Job` only if some are the built-in job's."""
    values = read_toml(config, f"--config {config}") if config else {}
    values |= {name: [values[name]] for name in _REPEATABLE if isinstance(values.get(name), str | int)}
    values |= flags
    if "dtype" in values and (is_sweep or values.get("rounds") or values.get("round")):
        values.setdefault("round_type", [values["dtype"]])
    if (values.get("preset") or default_preset) == "soak":
        values = {"preset": "soak", **_SOAK, **values}
    try:
        return (Comparison if values.keys() <= Comparison.model_fields.keys() else Job).model_validate(values)
    except ValidationError as error:
        raise UsageError(explain(error, prefix=f"--config {config}: ")) from error


def for_trace(job: Comparison) -> Comparison:
    """With a count of steps, a soak can be recorded, and does without the preset's hour."""
    has_preset_hour = job.preset == "soak" and job.duration == _SOAK["duration"]
    return job.model_copy(update={"duration": None}) if job.steps and has_preset_hour else job

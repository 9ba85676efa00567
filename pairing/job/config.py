"""Where options come from besides flags: TOML files, and the soak preset."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pairing.job.errors import UsageError, file_errors
from pairing.job.options import Job, explain

_SOAK = {"mode": "param-sync", "duration": "1h"}
_SOAK_BUILT_IN = {"dtype": "bfloat16", "model": "auto", "dp": 0}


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


def with_config(flags: Job, config: Path | None, default_preset: str | None = None, scripted: bool = False) -> Job:
    """The flags that were given, over a TOML file, over a preset."""
    values = read_toml(config, f"--config {config}") if config else {}
    values |= {name: [values[name]] for name in ("inject", "guard") if isinstance(values.get(name), str)}
    values |= flags.model_dump(exclude_unset=True)
    if (values.get("preset") or default_preset) == "soak":
        values = {"preset": "soak", **_SOAK, **({} if scripted else _SOAK_BUILT_IN), **values}
    try:
        return Job.model_validate(values)
    except ValidationError as error:
        raise UsageError(explain(error, prefix=f"--config {config}: ")) from error


def for_script(job: Job) -> Job:
    """Less what the preset says of the built-in job. A coordinator learns of a command only when the workers join."""
    preset = {name for name, value in _SOAK_BUILT_IN.items() if job.preset == "soak" and getattr(job, name) == value}
    return Job.model_validate(job.model_dump(exclude=preset))


def for_trace(job: Job) -> Job:
    """With a count of steps, a soak can be recorded, and does without the preset's hour."""
    has_preset_hour = job.preset == "soak" and job.duration == _SOAK["duration"]
    return job.model_copy(update={"duration": None}) if job.steps and has_preset_hour else job

"""What all options share: their base class, lengths of time, and their spelling as flags."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pairing.errors import UsageError

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """The seconds in `90`, `90s`, `15m` or `1h30m`."""
    text = text.lower().replace(" ", "")
    part = r"(\d{1,9}(?:\.\d{1,9})?)([smhd]|$)"
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, text))
    if not re.fullmatch(f"(?:{part})+", text) or not seconds:
        raise UsageError(f"{text!r} is not a length of time; write it like 90s, 15m or 8h")
    return seconds


def _checked_duration(value: object) -> str:
    parse_duration(str(value))
    return str(value)


Count = Annotated[int, Field(ge=1)]
Duration = Annotated[str, BeforeValidator(_checked_duration)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def explain(error: ValidationError, prefix: str = "--") -> str:
    """The first of pydantic's complaints, as one line about a flag."""
    first = error.errors()[0]
    name = ".".join(part for part in first["loc"][:2] if isinstance(part, str)).replace("_", "-") or "options"
    if first["type"] == "extra_forbidden":
        return f"{prefix}{name} is not an option"
    return f"{prefix}{name} {first['input']}: {first['msg'].removeprefix('Value error, ')}"


def as_flags(options: Options) -> list[str]:
    """The command line that gives these options. A preset has been applied, so it is not named."""
    flags = []
    for name, value in options.model_dump(mode="json", exclude_defaults=True, exclude={"preset"}).items():
        for each in value if isinstance(value, list) else [value]:
            flags += [flag_of(name), *([] if each is True else [str(each)])]
    return flags

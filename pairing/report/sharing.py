"""What is taken out of a run before it is shown to others: arguments, file names, a script's output, and inputs."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from pairing.compare.mismatch import Mismatch
from pairing.config.secrets import CommandLabels, without_arguments
from pairing.probe.keys import Phase
from pairing.record import Event, Record
from pairing.store.diagnoses import Diagnosed
from pairing.store.events import Started, Step
from pairing.store.findings import MANTISSA_BITS
from pairing.store.handshake import Joined
from pairing.store.kinds import workload_class

_Record = TypeVar("_Record", bound=Record)
# Within a JSON string, up to the end of its line.
_ERROR_MESSAGE = re.compile(r'(raised [\w.]+): (?:[^"\\]|\\[^n])*')
_FILE_NAME = re.compile(
    r"^.*(?= differs between the (runs|sides))|(?<=later run read ).*(?=, which an earlier)"
    r"|(?<=earlier one wrote \().*(?=\))|(?<=, saved )[^;]*",
    re.DOTALL,
)


def without_error_messages(json_text: str) -> str:
    """An exception's type stays. Its message may quote an argument, a password or the data."""
    return _ERROR_MESSAGE.sub(r"\1", json_text)


def _ranks_in(event: Event) -> list[Joined]:
    return [each for each in (event, *getattr(event, "ranks", ())) if isinstance(each, Joined)]


def _with_texts(record: _Record, change: Callable[[str], str], *fields: str) -> _Record:
    """Fields are found by their names, so that any feature's events are covered."""
    changed = {name: change(text) for name in fields if (text := getattr(record, name, None))}
    return record.model_copy(update=changed) if changed else record


def without_commands(events: Iterable[Event]) -> Iterator[Event]:
    """The handshake of an older run holds each worker's arguments, and a pairing's reason may quote them."""
    labels, replacements = CommandLabels(), dict[str, str]()

    def relabelled(joined: Joined) -> Joined:
        if not (command := joined.environment.get("command")):
            return joined
        replacements[command] = labels.label(shlex.join(without_arguments(shlex.split(command))), command)
        return joined.model_copy(update={"environment": joined.environment | {"command": replacements[command]}})

    for event in events:
        if isinstance(event, Joined):
            event = relabelled(event)
        elif ranks := _ranks_in(event):
            event = event.model_copy(update={"ranks": tuple(map(relabelled, ranks))})
        elif replacements:
            quoted = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))))
            event = _with_texts(event, partial(quoted.sub, lambda match: replacements[match[0]]), "reason")
        yield event


def without_output(events: Iterable[Event]) -> Iterator[Event]:
    """The built-in job's errors come from torch or the driver, and a vendor needs those."""
    is_private = True
    for event in events:
        if ranks := _ranks_in(event):
            is_private = workload_class(ranks[0].workload).is_private
        elif is_private and not isinstance(event, Started | Step | Mismatch):
            event = event.model_validate_json(without_error_messages(json.dumps(event.model_dump(mode="json"))))
        yield _with_texts(event, lambda _: "", "output")


def without_file_names(events: Iterable[Event]) -> Iterator[Event]:
    """A script often names its files after its arguments."""

    scrub = partial(_FILE_NAME.sub, "a file")

    def unnamed(mismatch: Mismatch) -> Mismatch:
        return mismatch.model_copy(update={"site": "output"}) if mismatch.is_saved else mismatch

    for event in events:
        if isinstance(event, Mismatch):
            event = unnamed(event)
        elif isinstance(event, Diagnosed):
            cause = _with_texts(event.cause, scrub, "detail")
            event = event.model_copy(update={"mismatch": unnamed(event.mismatch), "cause": cause})
        yield _with_texts(event, scrub, "detail", "cut_short", "reason")


def without_inputs(events: Iterable[Event]) -> Iterator[Event]:
    """One wrong element's relative error and flipped bits give its value away, and an integer may be a token."""
    for event in events:
        if isinstance(event, Mismatch) and event.difference:
            if event.phase is Phase.INPUT or event.difference.dtype not in MANTISSA_BITS:
                event = event.model_copy(update={"difference": None})
        elif isinstance(event, Mismatch) and event.departure and event.phase is Phase.INPUT:
            event = event.model_copy(update={"departure": event.departure.model_copy(update={"pattern": ""})})
        elif isinstance(event, Step) and event.mismatched:
            tallies = [each._replace(severity=None) if each.phase is Phase.INPUT else each for each in event.mismatched]
            event = event.model_copy(update={"mismatched": tuple(tallies)})
        yield event


FOR_OTHERS = without_commands, without_output, without_file_names

"""What is taken out of a run before it is shown to others: arguments, file names, a script's output, and inputs."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator

from pairing.compare.mismatch import Mismatch
from pairing.config.secrets import CommandLabels, without_arguments
from pairing.probe.keys import Phase, Workload
from pairing.store.attribution import Attribution
from pairing.store.events import (
    Diagnosed,
    Ended,
    Event,
    Failed,
    Joined,
    NodeEnded,
    NodeJoined,
    PairingEnded,
    Replayed,
    Step,
    Warned,
    parse_event,
)
from pairing.store.findings import MANTISSA_BITS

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
        elif isinstance(event, NodeJoined):
            event = event.model_copy(update={"ranks": tuple(map(relabelled, event.ranks))})
        elif isinstance(event, PairingEnded) and replacements:
            quoted = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
            event = event.model_copy(update={"reason": re.sub(quoted, lambda m: replacements[m[0]], event.reason)})
        yield event


def without_output(events: Iterable[Event]) -> Iterator[Event]:
    """The built-in job's errors come from torch or the driver, and a vendor needs those."""
    is_built_in = False
    for event in events:
        if isinstance(event, Joined | NodeJoined):
            is_built_in = (event if isinstance(event, Joined) else event.ranks[0]).workload is Workload.BUILT_IN
        if isinstance(event, Failed | NodeEnded):
            event = event.model_copy(update={"output": ""})
        if not is_built_in and isinstance(event, Failed | NodeEnded | Replayed | Attribution | PairingEnded | Ended):
            event = parse_event(without_error_messages(json.dumps(event.model_dump(mode="json"))))
        yield event


def without_file_names(events: Iterable[Event]) -> Iterator[Event]:
    """A script often names its files after its arguments."""

    def unnamed(mismatch: Mismatch) -> Mismatch:
        return mismatch.model_copy(update={"site": "output"}) if mismatch.is_saved else mismatch

    for event in events:
        match event:
            case Mismatch():
                event = unnamed(event)
            case Diagnosed():
                cause = event.cause.model_copy(update={"detail": _FILE_NAME.sub("a file", event.cause.detail)})
                event = event.model_copy(update={"mismatch": unnamed(event.mismatch), "cause": cause})
            case Warned():
                event = event.model_copy(update={"detail": _FILE_NAME.sub("a file", event.detail)})
            case Ended(cut_short=str(why)):
                event = event.model_copy(update={"cut_short": _FILE_NAME.sub("a file", why)})
            case PairingEnded():
                event = event.model_copy(update={"reason": _FILE_NAME.sub("a file", event.reason)})
        yield event


def without_inputs(events: Iterable[Event]) -> Iterator[Event]:
    """One wrong element's relative error and flipped bits give its value away, and an integer may be a token."""
    for event in events:
        if isinstance(event, Mismatch) and event.difference:
            if event.phase is Phase.INPUT or event.difference.dtype not in MANTISSA_BITS:
                event = event.model_copy(update={"difference": None})
        elif isinstance(event, Step) and event.mismatched:
            tallies = [each._replace(severity=None) if each.phase is Phase.INPUT else each for each in event.mismatched]
            event = event.model_copy(update={"mismatched": tuple(tallies)})
        yield event


FOR_OTHERS = without_commands, without_output, without_file_names

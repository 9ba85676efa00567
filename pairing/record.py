"""The base of all that is stored or sent as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # JSON has no NaN, and a NaN loss is a finding.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", validate_by_name=True, serialize_by_alias=True)


class Event(Record):
    """A line of a run folder. Each kind has its name in a field `event`, and lives with the feature that stores it."""


class Fact(Event):
    """An event that a run has few of. The state keeps them all, for `RunState.all`."""


class RankFact(Fact):
    """One that a rank of a pair may send, and that the coordinator only stores."""

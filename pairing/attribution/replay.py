"""A script cannot replay a step, so it is run again up to the first mismatch, and held against itself."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile, zip_longest

from pairing.attach.launcher import Outcome
from pairing.attach.options import AttachOptions, Pin
from pairing.compare.streams import Stream
from pairing.probe.keys import Probe, checksum_of
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.convert import add_checksums


def rerun(
    first: Outcome, options: AttachOptions, order: pb.Decision, launch: Callable[[AttachOptions], Outcome]
) -> pb.Replayed:
    def up_to_the_mismatch(stream: Stream) -> "takewhile[Probe]":
        def is_before(probe: Probe) -> bool:
            return (probe.key.step, probe.ordinal) <= (
                order.step,
                order.ordinal if probe.key.rank in order.ranks else -1,
            )

        return takewhile(is_before, stream.probes())

    def checksum(outcome: Outcome) -> int:
        return add_checksums(checksum_of(up_to_the_mismatch(stream)) for stream in outcome.streams.values())

    if first.leftovers:  # It read files that have changed since, so no rerun can start as it did.
        return pb.Replayed()
    reply, num_repeats = pb.Replayed(checksums=[checksum(first)]), 0
    for attempt in range(1, order.times + 1):
        # What the first attempt wrote is hidden, so that a script that resumes starts where it did then.
        again = launch(replace(options, paired=False, attempt=attempt, stop_after=order.step, pins=[Pin.LEFTOVER]))
        if again.failure or again.streams.keys() != first.streams.keys():
            return pb.Replayed(failure=again.detail or "ran other processes than its first launch")
        reply.checksums.append(checksum(again))
        differences = []
        for identity, stream in first.streams.items():
            for then, now in zip_longest(up_to_the_mismatch(stream), up_to_the_mismatch(again.streams[identity])):
                if not (then and now and then.place == now.place):
                    reply.wavered = True
                if reply.wavered or then.digest != now.digest:
                    differences.append(((then or now).key.step, (then or now).ordinal, identity.rank))
                    break
        earliest = min(differences, default=(0, 0, 0))[:2]
        reply.unrepeated.update(
            {rank: step << 32 | ordinal for step, ordinal, rank in differences if (step, ordinal) == earliest}
        )
        reply.times = attempt
        num_repeats += not differences
        reply.wavered |= bool(num_repeats and reply.unrepeated)
    return reply

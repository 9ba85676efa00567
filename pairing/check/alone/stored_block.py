"""The block that a logged rerun has stored, and the questions that a tester can answer about it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import save

from pairing.attribution.attributions import Attribution, IsolatedOperator
from pairing.attribution.investigation import Investigation
from pairing.attribution.isolation import first_to_vary
from pairing.attribution.progress import CLEAN_TRIES, Obstacle, Progress, Steps, TesterId, ask_one
from pairing.attribution.requests import (
    BlockInputs,
    Bounds,
    CheckAlone,
    Loaded,
    OperatorCase,
    Repeat,
    Repeated,
    SendOperator,
)
from pairing.attribution.this_host import Place, ThisHost
from pairing.operators.blocks import Block, block_file
from pairing.operators.description import TensorLayout
from pairing.operators.logged import Operator
from pairing.operators.vetted import is_vetted
from pairing.text import count

_RUNS_IN_EACH_LAYOUT, _MOST_JUDGED = 20, 12


class StoredBlock(ThisHost):
    block: Block
    repeats: list[tuple[str, str | None, int, int]]
    """In the script's own process: each operator, its line, its odd results and its runs."""
    path: Path = Path()

    @classmethod
    def read(cls, folder: Path, rank: int) -> Self | None:
        if not (path := block_file(folder, rank)).exists():
            return None
        return cls.model_validate_json(path.read_text()).model_copy(update={"path": path})

    def position_of(self, logged: Operator) -> int | None:
        """Memory is numbered otherwise in a block, so the call is known by its values."""

        def call(operator: Operator) -> tuple[object, ...]:
            return operator.name, operator.source, [view.digest for view in operator.inputs]

        return next((each for each in self.block.computing if call(self.block.operators[each]) == call(logged)), None)

    def load(self, tester: TesterId) -> Steps[None]:
        inputs = {str(each): np.fromfile(self.path.with_suffix(f".{each}"), np.uint8) for each in self.block.inputs}
        yield from ask_one(tester, BlockInputs(block=self.block, tensors=save(inputs)), Loaded)

    def case_at(self, tester: TesterId, position: int) -> Steps[OperatorCase]:
        yield from self.load(tester)
        return (yield from ask_one(tester, SendOperator(position=position), OperatorCase))

    def depends_on_layout(self, tester: TesterId, position: int, other: Operator) -> Steps[bool]:
        """Whether the operator gives one result on its own inputs, and another if they lie as the other call's did."""
        case, results = (yield from self.case_at(tester, position)), []
        for layouts in (case.call.inputs, list(map(TensorLayout.of, other.inputs))):
            call = case.call.model_copy(update={"inputs": layouts})
            yield from ask_one(tester, case.model_copy(update={"call": call}), Loaded)
            answer = yield from ask_one(tester, Repeat(runs=_RUNS_IN_EACH_LAYOUT, seconds=2), Repeated)
            threads = max(each.threads for each in answer.results)
            results.append({digest for each in answer.results if each.threads == threads for digest, _ in each.counts})
        return len(results[0]) == len(results[1]) == 1 and results[0] != results[1]


class BlockInvestigation(Investigation[Place]):
    """The operator is the one that two logs singled out, or else one that varies as the block is repeated."""

    def __init__(self, stored: StoredBlock, rank: int, position: int | None, progress: Progress[Attribution]) -> None:
        super().__init__(*stored.places(rank), progress)
        self._stored, self._position = stored, position

    def fetch(self, suspect: TesterId) -> Steps[tuple[OperatorCase, IsolatedOperator]]:
        position = self._position if self._position is not None else (yield from self._search(suspect))
        return (yield from self._stored.case_at(suspect, position)), self._operator_at(position, suspect.number)

    def _operator_at(self, position: int, rank: int) -> IsolatedOperator:
        operator = self._stored.block.operators[position]
        return IsolatedOperator.of(operator.name, operator.source, rank, operator.inputs, operator.outputs)

    def _search(self, tester: TesterId) -> Steps[int]:
        block, progress = self._stored.block, self.progress
        yield from self._stored.load(tester)
        progress.start_the_clock()
        as_in_the_script = {"is_deterministic": False, "on_other_devices": True}
        if varied := (
            yield from first_to_vary(progress, {tester.number: block}, [tester], CLEAN_TRIES, **as_in_the_script)
        ):
            return varied[1]
        progress.start_the_clock()
        for position in self._vetted(tester.number):
            if progress.seconds_left and (yield from self._is_far_from_float64(tester, position)):
                self.is_intermittent = False
                return position
        operators, runs = count(len(block.computing), "operator"), count(progress.found.block_tries, "run")
        raise Obstacle(f"the {operators} that computed it gave one result here in {runs}")

    def _vetted(self, rank: int) -> Iterator[int]:
        distinct = {self._operator_at(each, rank): each for each in self._stored.block.computing}
        return iter([at for each, at in distinct.items() if is_vetted(each.name, each.dtype)][:_MOST_JUDGED])

    def _is_far_from_float64(self, tester: TesterId, position: int) -> Steps[bool]:
        with suppress(Obstacle):
            yield from ask_one(tester, (yield from self._stored.case_at(tester, position)), Loaded)
            yield from ask_one(tester, Repeat(runs=1, seconds=0), Repeated)
            return bool((yield from ask_one(tester, CheckAlone(), Bounds)).far_beyond)
        return False

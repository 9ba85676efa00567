"""Which operators, with which arguments, computed each probe of a paired script.

A script can take another path once, on the clock or a private generator, and that looks just like a passing fault.
So each tensor is traced back through its operators, to tensors whose values are known: earlier probes, or ones that
are digested as they are read. Few probes are ever asked about, so their lineage is only added up then.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.operators.arguments import OperatorArguments
from pairing.operators.logged import allocates, is_collective
from pairing.probe.digest import Digest, Digests
from pairing.probe.dispatch import LastingMode
from pairing.probe.keys import Context, ProbeKey
from pairing.probe.tensors import covers_its_storage, is_lazy, unobserved
from pairing.script.probes.observer import Observer

_Geometry = tuple[object, ...]


@dataclass(eq=False, slots=True)
class _Node:
    facts: object
    """They have the same `repr` on both sides if they are equal."""
    inputs: "list[_Node]" = field(default_factory=list)
    value: Digest = 0


@dataclass(slots=True)
class _Contents:
    """Of a storage."""

    node: _Node
    step: int | None
    """In which it was computed. None for a probe, whose digest stays good."""
    is_resizable: bool
    """torch turns that off when it hands the memory to NumPy, which writes unseen."""
    views: dict[_Geometry, object]
    """How each view was made. That stands for its shape, which a wrong value can change, as in routing a token."""


@dataclass
class _BlindOnError:
    """A tensor of a kind that cannot be followed must not fail the user's script."""

    go_blind: Callable[[], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if is_caught := isinstance(error, Exception):
            self.go_blind()
        return is_caught


class Lineage(LastingMode, Observer):
    def __init__(self, digests: Digests) -> None:
        super().__init__()
        self._digests, self._step, self._is_blind = digests, 0, False
        self._blind_on_error = _BlindOnError(self.on_unseen_code)
        self._contents: WeakKeyDictionary[torch.UntypedStorage, _Contents] = WeakKeyDictionary()
        self._probes: dict[int, list[tuple[_Node | None, int]]] = defaultdict(list)
        """By step and ordinal, with how many collectives came before."""
        self._collectives: dict[int, list[_Node]] = defaultdict(list)

    def on_unseen_code(self) -> None:
        """It goes blind for good, since kernels now write to tensors with no operator to show for it."""
        self._is_blind = True

    def on_abandon(self) -> None:
        self.on_unseen_code()
        self.leave()

    def on_probe(self, key: ProbeKey, tensor: Tensor, context: Context, digest: Digest) -> None:
        contents = None if self._is_blind or is_lazy(tensor) else self._known(tensor)
        is_seen = contents and contents.node.facts != "read"
        self._probes[self._step].append(
            (_read_of(contents, tensor) if contents and is_seen else None, len(self._collectives[self._step]))
        )
        if not (self._is_blind or is_lazy(tensor)) and covers_its_storage(tensor) and (contents or _is_private(tensor)):
            self._set(tensor, _Node("probed", value=digest), step=None)

    def after_step(self, step: int) -> None:
        """The step before is kept too, since an update's mismatch is asked about a step later."""
        self._step = step + 1
        for log in (self._probes, self._collectives):
            log.pop(step - 1, None)

    def digest_at(self, step: int, ordinal: int | None) -> str:
        """Of a probe and all that this rank had sent by then, or with no probe of all that it sent. Empty if unseen."""
        nodes: list[_Node | None] = list(self._collectives[step])
        if ordinal is not None:
            node, num_sent = self._probes[step][ordinal] if ordinal < len(self._probes[step]) else (None, 0)
            nodes = [node, *nodes[:num_sent]]
        if self._is_blind or None in nodes:
            return ""
        return f"{_digest(_Node(None, [each for each in nodes if each])):x}"

    def reaches_a_collective(self, step: int, ordinal: int) -> bool:
        """Whether a probe was computed from what a collective or a receive wrote, with no probe between."""
        pending, seen = [node for node, _ in self._probes[step][ordinal : ordinal + 1] if node], set[_Node]()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += node.inputs
        return not seen.isdisjoint(self._collectives[step])

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_blind or not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        after = None
        with unobserved(), self._blind_on_error:
            after = self._before(OperatorArguments(operator, args, kwargs), operator.is_view)
        result = operator(*args, **kwargs)
        if after:
            with unobserved(), self._blind_on_error:
                after(result)
        return result

    def _before(self, call: OperatorArguments, is_view: bool) -> Callable[[object], None] | None:
        if any(map(is_lazy, call.tensors)) or torch.utils.data.get_worker_info() is not None:
            self.on_unseen_code()
            return None
        before = list(map(self._known, call.tensors))
        node = None if is_view else self._node_of(call, before)
        were_private = [_is_private(call.tensors[index]) for index in call.writes]

        def after(result: object) -> None:
            if any(map(is_lazy, outputs := call.results_in(result))):
                self.on_unseen_code()
            elif node:
                self._note_outputs(call, node, outputs, were_private)
            if before and before[0] and not call.writes:
                _note_views(call, before[0], outputs)

        return after

    def _node_of(self, call: OperatorArguments, before: list[_Contents | None]) -> _Node:
        inputs = [
            _Node(_geometry(tensor)[0]) if index in call.unread and not contents else self._read(tensor, contents)
            for index, (tensor, contents) in enumerate(zip(call.tensors, before, strict=True))
        ]
        self._digests.launch()  # Before the operator can write to what was read.
        generator = xxh3_64_intdigest(call.generator_state()) if call.is_random else 0
        node = _Node((call.name, call.arguments, list(map(_describe, call.objects)), generator), inputs)
        if is_collective(call.name):
            self._collectives[self._step].append(node)
        return node

    def _read(self, tensor: Tensor, contents: _Contents | None) -> _Node:
        if contents:
            return _read_of(contents, tensor)
        is_there = tensor.untyped_storage().nbytes() > 0  # FSDP frees the memory of tensors that it is not using.
        node = _Node("read", value=self._digests.add(tensor) if is_there else 0)
        if covers_its_storage(tensor) and _is_private(tensor):
            self._set(tensor, node, self._step)
        return _Node(None, [node])

    def _note_outputs(
        self, call: OperatorArguments, node: _Node, outputs: list[Tensor], were_private: list[bool]
    ) -> None:
        # Another library's operator may run any code, and an allocation holds whatever was there.
        is_seen = (call.name.startswith("aten.") or is_collective(call.name)) and not allocates(call.name)
        inputs = {id(each.untyped_storage()) for each in call.tensors}
        for number, output in enumerate(outputs):
            storage, result = output.untyped_storage(), _Node(number, [node])
            if number >= len(were_private):
                if is_seen and id(storage) not in inputs:
                    self._set(output, result, self._step)
            elif is_seen and (contents := self._contents.get(storage)) and self._is_current(contents):
                contents.node, contents.step, contents.is_resizable = result, self._step, storage.resizable()
            elif is_seen and were_private[number] and covers_its_storage(output):
                self._set(output, result, self._step)
            else:
                self._contents.pop(storage, None)

    def _known(self, tensor: Tensor) -> _Contents | None:
        if (contents := self._contents.get(storage := tensor.untyped_storage())) is None:
            return None
        if not self._is_current(contents) or contents.is_resizable != storage.resizable():
            del self._contents[storage]
            return None
        return contents

    def _is_current(self, contents: _Contents) -> bool:
        """Otherwise a tensor that is updated in place would keep its whole history alive."""
        return contents.step in (None, self._step)

    def _set(self, tensor: Tensor, node: _Node, step: int | None) -> None:
        storage = tensor.untyped_storage()
        self._contents[storage] = _Contents(node, step, storage.resizable(), {_geometry(tensor): None})


def _geometry(tensor: Tensor) -> _Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _note_views(call: OperatorArguments, contents: _Contents, outputs: list[Tensor]) -> None:
    base = call.tensors[0]
    for number, output in enumerate(outputs):
        if output.untyped_storage() is base.untyped_storage():
            of_base = contents.views.get(geometry := _geometry(base), geometry)
            contents.views.setdefault(_geometry(output), (of_base, call.name, call.arguments, number))


def _read_of(contents: _Contents, tensor: Tensor) -> _Node:
    return _Node(contents.views.get(geometry := _geometry(tensor), geometry), [contents.node])


def _is_private(tensor: Tensor) -> bool:
    """Whether only torch can write to it: its memory is not NumPy's, a file's or another process's."""
    return bool(tensor.untyped_storage().resizable())


def _describe(value: object) -> object:
    """Of a collective's arguments, the kind of reduction and the group's ranks decide its result."""
    if isinstance(value, torch.ScriptObject):
        with suppress(RuntimeError, AttributeError, KeyError):
            if value._type().name() == "ReduceOp":  # type: ignore[attr-defined]
                return value.op()  # type: ignore[attr-defined]
            return torch.distributed.get_process_group_ranks(torch.distributed.ProcessGroup.unbox(value))
    return value if isinstance(value, complex) else type(value).__name__


def _digest(root: _Node) -> int:
    """With a stack of its own, since a recurrent layer's lineage is deeper than Python's."""
    digests: dict[_Node, int] = {}
    pending = [root]
    while pending:
        if missing := [each for each in pending[-1].inputs if each not in digests]:
            pending += missing
        elif (node := pending.pop()) not in digests:
            # A value counts the same whether it was probed or read.
            facts = None if node.facts in ("probed", "read") else node.facts
            digests[node] = xxh3_64_intdigest(
                repr((facts, int(node.value), [digests[each] for each in node.inputs])).encode()
            )
    return digests[root]

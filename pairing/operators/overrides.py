"""Puts a Python function in front of chosen kernels, underneath autograd, and takes it out again.

Unlike a dispatch mode, that leaves compiled code compiled, and costs nothing for the operators that are not chosen.
"""

import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pairing.probe.dispatch import never_compiled

Kernel = Callable[..., Any]
OnCall = Callable[[Any, Kernel, tuple[Any, ...], dict[str, Any]], Any]
"""It is given the operator, the kernel that would have run, and the arguments."""

_PLAIN_TYPE = re.compile(r"(Optional\[|List\[)*(Tensor|int|float|bool|str|number)\]*")
_NUMBERS = (bool, int, float, complex)
# These libraries of torch's hold packed weights or process groups, and these operators compute nothing.
_LEFT_ALONE = re.compile(
    r"\w*(c10d|quantiz|prepacked|symm_mem)|aten::_?(copy|fill|zero|resize|set_|record_stream|assert)"
)
_WITHOUT_A_KERNEL_OF_THEIR_OWN = ("aten::convolution", "aten::convolution_backward")
_OVERRIDE_WARNING = "ignore", re.compile("Warning only once for all operators"), UserWarning, None, 0
_calls = threading.local()


def operators_with_kernels(device_kind: str) -> Iterator[Any]:
    """Those that compute tensors from tensors, and whose arguments pass through Python unchanged."""
    key, has_kernel = torch._C._dispatch_key_for_device(device_kind), torch._C._dispatch_has_kernel_for_dispatch_key
    own = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    # A backend with one fallback for everything lists no kernels.
    borrowed = [] if device_kind == "cuda" else torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {*own, *(each for each in borrowed if each.startswith("aten::")), *_WITHOUT_A_KERNEL_OF_THEIR_OWN}:
        # A first kernel for a composite operator would change its gradient.
        is_composite = has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, key)
        if not (is_composite or _LEFT_ALONE.match(name)) and (operator := _plain_operator(name)):
            yield operator


@cache
def _plain_operator(name: str) -> Any:
    library, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, library), packet, None), overload or "default", None)
    if not isinstance(operator, torch._ops.OpOverload) or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return None
    taken, given = (
        [str(each.type) for each in part] for part in (operator._schema.arguments, operator._schema.returns)
    )
    is_plain = all(map(_PLAIN_TYPE.fullmatch, taken)) and all("Tensor" in each for each in given)
    return operator if is_plain and any("Tensor" in each for each in taken) else None


class KernelOverrides:
    def __init__(self, device_kind: str, on_call: OnCall) -> None:
        self._key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device_kind))
        self._on_call = on_call
        self._libraries: dict[Any, Any] = {}
        self._retired: dict[Any, object] = {}
        self._permanent: set[Any] = set()
        _number_passer()

    @property
    def wrapped(self) -> Collection[Any]:
        return self._libraries.keys()

    def wrap(self, operators: Collection[Any]) -> None:
        """Just these, from now on."""
        for operator in self._libraries.keys() - operators - self._permanent:
            # Another thread may still be inside it.
            self._retired[operator] = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
                operator.name(), self._key
            )
            self._libraries.pop(operator).reset()
        # `catch_warnings` would make Python forget which of the job's warnings it has shown.
        filters: Any = warnings.filters
        filters.insert(0, _OVERRIDE_WARNING)
        try:
            for operator in set(operators) - self._libraries.keys():
                self._libraries[operator] = self._install(operator)
        finally:
            filters.remove(_OVERRIDE_WARNING)

    def keep(self, operator: Any) -> None:
        """For one that another thread calls. The dispatcher takes no lock, so removing a kernel could race with it."""
        self._permanent.add(operator)

    def _install(self, operator: Any) -> Any:
        beneath = torch._C._dispatch_get_computed_kernel_for_dispatch_key(operator.name(), self._key)
        on_call, positions = self._on_call, _tensor_positions(operator)

        def override(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            kernel = partial(beneath.call_boxed, keys)
            if any(type(args[each]) in _NUMBERS for each in positions if each < len(args)):
                kernel = partial(_call_with_numbers, kernel)
            if not torch._C._len_torch_dispatch_stack():
                return on_call(operator, kernel, args, kwargs)
            with _disable_current_modes():  # Under a mode, torch takes any Python kernel beneath for this one.
                return on_call(operator, kernel, args, kwargs)

        never_compiled(override, nor_their_callees=True)
        library: Any = torch._C._dispatch_library("IMPL", operator.namespace, self._key.name)
        library.impl(operator.name(), self._key, override, True)
        return library


@cache
def _tensor_positions(operator: Any) -> list[int]:
    types = (str(each.type) for each in operator._schema.arguments)
    return [position for position, kind in enumerate(types) if kind in ("Tensor", "Optional[Tensor]")]


def _call_with_numbers(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """In `x * 2`, the kernel's second tensor reaches Python as a number, and no tensor made here would promote alike.

    torch turns such a number back only during a call of certain operators, among them all of `prims`.
    """
    results: list[Any] = []
    _calls.next = lambda: results.append(kernel(*args, **kwargs))
    with torch._C.DisableTorchFunction():
        _number_passer()[1]()
    return results[0]


@cache
def _number_passer() -> tuple[object, Callable[[], None]]:
    """With its library, which must stay alive."""
    library = torch.library.Library("prims", "FRAGMENT")
    library.define("pairing_call_with_numbers() -> ()")
    library.impl("pairing_call_with_numbers", lambda: vars(_calls).pop("next")(), "CompositeExplicitAutograd")
    return library, torch.ops.prims.pairing_call_with_numbers.default

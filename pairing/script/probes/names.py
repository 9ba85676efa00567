"""Names a user's modules and parameters as `named_modules()` and `named_parameters()` do."""

import threading
import weakref
from collections import Counter
from itertools import filterfalse

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from pairing.script.probes.observer import Parameters

# These add nothing but a prefix, and a site should be the same with or without them.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


def _unwrapped(module: nn.Module) -> nn.Module:
    for kind in type(module).__mro__:
        if (inner := module._modules.get(_WRAPPERS.get(kind.__name__, ""))) is not None:
            return _unwrapped(inner)
    return module


class Names:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        """By `id`, for as long as its owner lives. A weak dictionary would take longer than a small digest."""
        self._parents = WeakIdKeyDictionary()
        self._owners = WeakIdKeyDictionary()
        self._taken: set[str] = set()
        self._models: Counter[str] = Counter()
        self._roots = WeakIdKeyDictionary()
        """Of the models that have run: their prefix."""
        self._modules = WeakIdKeyDictionary()
        self._num_parameters = 0
        self.trained: set[int] = set()
        """By `id`, the named modules that have been called in training."""

    @property
    def modules(self) -> list[nn.Module]:
        """All that are alive and hold a parameter or a module, in the order in which they were made."""
        return list(self._modules.keys())

    def note_module(self, module: nn.Module) -> None:
        if threading.current_thread() is threading.main_thread():  # Another's may be half built when it is looked at.
            self._modules[module] = None

    def note_parent(self, parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        """Lightning, for one, calls a model's parts and never the model."""
        self.note_module(parent)
        if child is not None and self._parent_of(child) is None:
            self._parents[child] = weakref.ref(parent)

    def of(self, owner: nn.Module | Tensor) -> str | None:
        return self._names.get(id(owner))

    def has_trained(self, module: nn.Module) -> bool:
        return id(module) in self.trained

    def of_buffer(self, module: nn.Module, name: str) -> str:
        return f"{self._roots[module]}{name}" if module in self._roots else f"{self.of(module)}.{name}"

    def root_of(self, module: nn.Module) -> nn.Module:
        lineage = [module]
        while (parent := self._parent_of(lineage[-1])) is not None and not any(parent is seen for seen in lineage):
            lineage.append(parent)
        return _unwrapped(lineage[-1])

    def adopt(self, module: nn.Module) -> list[Tensor]:
        """Names the whole model that a module is part of, and returns the parameters that are new."""
        root = self.root_of(module)
        label = type(root).__name__
        new = [(name, each) for name, each in root.named_parameters() if not self.of(each)]
        prefix = ""
        if new and not self.of(root):
            self._models[label] += 1
            if any(name in self._taken for name, _ in new):  # A second model, with parts named as the first's.
                label = f"{label}#{self._models[label]}"
                prefix = f"{label}."
            else:
                self._taken.update(name for name, _ in new)
        self._roots.setdefault(root, prefix)
        for name, each in root.named_modules():
            self._name(each, prefix + name if name else label)
        self._name(module, label if _unwrapped(module) is root else type(module).__name__)
        self._owners.update({each: (weakref.ref(root), prefix) for _, each in new})
        return [self._add_parameter(each, prefix + name) for name, each in new]

    def buffers(self) -> dict[str, Tensor]:
        """Of every model that has run, saved or not."""
        return {prefix + name: each for root, prefix in self._roots.items() for name, each in root.named_buffers()}

    def buffers_beside(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        """The buffers that are saved with the models that these parameters belong to."""
        owners = filter(None, map(self._owners.get, parameters))
        models = {id(model()): (model(), prefix) for model, prefix in owners}
        return {
            prefix + (f"{path}.{name}" if path else name): buffer
            for model, prefix in models.values()
            for path, module in (model.named_modules() if model is not None else ())
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }

    def of_parameters(self, optimizer: Optimizer) -> Parameters:
        """One that belongs to no module that has run gets a number."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in filterfalse(self.of, parameters):
            self._add_parameter(parameter, f"parameter#{self._num_parameters}")
        return [(self._names[id(parameter)], parameter) for parameter in parameters]

    def _add_parameter(self, parameter: Tensor, name: str) -> Tensor:
        self._name(parameter, name)
        self._num_parameters += 1
        return parameter

    def _name(self, owner: nn.Module | Tensor, name: str) -> None:
        if id(owner) not in self._names:
            self._names[id(owner)] = name
            weakref.finalize(owner, self._forget, id(owner)).atexit = False

    def _forget(self, identity: int) -> None:
        del self._names[identity]
        self.trained.discard(identity)

    def _parent_of(self, module: nn.Module) -> nn.Module | None:
        parent: weakref.ref[nn.Module] | None = self._parents.get(module)
        return parent() if parent else None

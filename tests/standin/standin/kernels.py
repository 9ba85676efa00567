"""Every operator, by running the CPU's kernel on the device's memory.

STANDIN_DEFECT, as in `aten.silu.out 0`, has one device flip a bit in each result of that operator.
"""

import os
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from standin import profiler
from standin.device import default_generators, visible_devices
from standin.runtime import OFF_HOST
from standin.streams import current_stream, lock, settings

aten = torch.ops.aten
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXES = {aten.index, aten._index_put_impl_}
_MATMULS = {aten.mm, aten.bmm, aten.addmm}
_DEFECT = os.environ.get("STANDIN_DEFECT", "").split()
_library = torch.library.Library("_", "IMPL")


def register():
    _library.fallback(_dispatch, "PrivateUse2")


def _dispatch(operator, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return _kernel_of(operator)(*args, **kwargs)


@cache
def _kernel_of(operator):
    if operator.is_view or operator.overloadpacket in (aten.set_, aten.is_set_to):
        return partial(operator.redispatch, _CPU)
    return {aten._copy_from: _copy, aten.resize_: _resize}.get(operator.overloadpacket, partial(_run, operator))


def _tensors_in(values):
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for value in nested for each in value if isinstance(each, Tensor)]


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


def _is_ours(value):
    return not value.is_cpu


def _on_host(tensor):
    """The same memory."""
    if not _is_ours(tensor):
        return tensor
    storage, alias = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return alias.resize_(tensor.shape)
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() ^ OFF_HOST, alias.device, storage.nbytes()
    )
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storages(tensors):
    return [each.untyped_storage() for each in tensors if _is_ours(each)]


def _resize(tensor, size, memory_format=None):
    fresh = torch.empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)
    if fresh.numel() > tensor.numel():
        return tensor.set_(fresh.untyped_storage(), 0, fresh.shape, fresh.stride())
    return tensor if tensor.shape == fresh.shape else tensor.as_strided_(size, fresh.stride())


def _copy(source, target, non_blocking=False):
    if settings["graph"] and (non_blocking or (_is_ours(source) and _is_ours(target))):
        settings["graph"].kernels.append(partial(_copy, source, target, True))
        return target
    stream = current_stream((source if _is_ours(source) else target).device)
    stream.launch(_storages([source]), _storages([target]))
    is_plain = (source.dtype, source.stride()) == (target.dtype, target.stride())
    profiler.note(f"Memcpy {source.device.type} to {target.device.type}" if is_plain else "copy_kernel")
    if non_blocking and not _is_ours(target):
        target.fill_(85)  # First, since another thread's wait may deliver the copy at once.
        stream.deliver_later(partial(target.data.copy_, _on_host(source).clone()))
    else:
        _on_host(target).copy_(_on_host(source))
    if _is_ours(source) and _is_ours(target):
        current_stream(target.device).wait_stream(stream)
    elif not non_blocking:
        stream.synchronize()
    return target


@cache
def _written(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


@cache
def _tensor_positions(operator):
    return [position for position, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"]


def _device_of(operator, tensors, kwargs):
    """A number on the host may join in, and so may indices."""
    may_mix = operator.overloadpacket in _INDEXES
    devices = {each.device for each in tensors if _is_ours(each) or (each.ndim and not may_mix)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found {devices}")
    return devices.pop() if devices else kwargs["device"]


@contextmanager
def _drawing(generator):
    with lock:
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((generator.seed, generator.offset)) % 2**63)
        generator.offset += 4
        yield
        torch.default_generator.set_state(before)


def _run(operator, *args, **kwargs):
    tensors = _tensors_in((*args, *kwargs.values()))
    stream = current_stream(device := _device_of(operator, tensors, kwargs))
    written = _tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in _written(operator)])
    stream.launch(_storages(tensors), _storages(written))
    profiler.note("Memset (Device)" if operator is aten.zero_.default else f"{operator}_kernel")
    if operator.overloadpacket in _MATMULS and torch.get_deterministic_debug_mode() == 2:
        _check_the_workspace()
    if _WAITS & set(operator.tags) and operator.overloadpacket not in _INDEXES:
        stream.synchronize()

    # A kernel that is captured runs on copies, only to find the shapes of its results.
    graph, aliases = settings["graph"], {id(each): _on_host(each) for each in tensors}
    aliases |= {id(each): aliases[id(each)].clone() for each in written if graph}
    host_args, *values = _mapped(lambda each: aliases[id(each)], (args, *kwargs.values()))
    host_kwargs = dict(zip(kwargs, values, strict=True))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _drawing(default_generators[device.index]) if is_random else nullcontext():
        # Python is given a number where C++ had wrapped one in a tensor, and that takes another overload.
        has_number = any(isinstance(args[at], int | float) for at in _tensor_positions(operator) if at < len(args))
        results = (operator.overloadpacket if has_number else operator)(
            *host_args, **host_kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        )
    if (
        _DEFECT
        and [str(operator), visible_devices()[device.index]] == _DEFECT
        and (wrong := _tensors_in([results])[0]).numel()
    ):
        wrong.as_strided((1,), (1,)).view(torch.uint8)[-1:].bitwise_xor_(4)

    def on_device(result):
        given = next((each for each in written if aliases[id(each)] is result), None)
        if given is not None and given.shape == result.shape:
            return given
        if given is None:
            given = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
        stream.wrote(_storages([_resize(given, result.shape)]))
        if not graph:
            _on_host(given).copy_(result)
        return given

    results = _mapped(on_device, results)
    if graph:
        graph.kernels.append(partial(_replay, operator, args, kwargs, results))
    return results


def _check_the_workspace():
    """As torch 2.9 does."""
    if os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in (":4096:8", ":16:8"):
        raise RuntimeError("this operation is not deterministic because it uses CuBLAS; set CUBLAS_WORKSPACE_CONFIG")


def _replay(operator, args, kwargs, results):
    for result, again in zip(_tensors_in([results]), _tensors_in([_run(operator, *args, **kwargs)]), strict=True):
        if result is not again:
            _copy(again, result)

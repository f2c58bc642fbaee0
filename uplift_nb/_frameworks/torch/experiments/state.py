"""Puts PyTorch's tensors, gradients and random generators back, and blocks its ways to write.

Modules, optimizers and schedulers are Python objects, and are put back as all others are.
"""

import sys
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.borrowing.side_effects import SideEffectGuard
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._frameworks.copies import require_room
from uplift_nb._frameworks.torch.experiments.backend import accelerator_in_use
from uplift_nb._recorder.patching import Function, Patches


def generators_in(found: Reachable) -> list[Any]:
    return [value for _, value in found if type(value) is torch.Generator]


def stop_workers(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


class TorchState(FrameworkState):
    def __init__(self, heap: Heap) -> None:
        self._undo = ExitStack()
        self._loaders = heap.instances_of(DataLoader)
        self._iterators: WeakSet[Any] = WeakSet()  # those that were made meanwhile
        self._saved: set[object] = set()  # the ids of tensors, and the addresses of their memory
        self._undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device := accelerator_in_use():
            for index in range(device.device_count()):
                self._undo.callback(device.set_rng_state, device.get_rng_state(index), index)
        self._undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())

    def include(self, found: Reachable) -> None:
        for generator in generators_in(found):
            self._undo.callback(generator.set_state, generator.get_state())
        tensors = [value for _, value in found if issubclass(type(value), torch.Tensor)]
        tensors = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
        tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
        new = {id(t): t for t in tensors if id(t) not in self._saved and not t.is_meta}
        contents = {k: v for k, v in map(_memory_of, new.values()) if k not in self._saved}
        self._saved.update(new, contents)
        require_room(
            sum(each.numel() * each.element_size() for each in contents.values()), "tensors"
        )
        for tensor in new.values():
            self._save_attributes(tensor)
        for memory in contents.values():
            self._undo.callback(_refill, memory, memory.detach().to("cpu", copy=True))

    def watch(self, patches: Patches, guard: SideEffectGuard) -> None:
        # Persistent workers hold random generators of their own, which could not be put back.
        for loader in self._loaders:
            if "_iterator" in vars(loader):
                self._undo.callback(vars(loader).update, _iterator=loader._iterator)
                vars(loader)["_iterator"] = None
        self._loaders = []
        patches.wrap(DataLoader, "_get_iterator", self._noting_workers)
        guard.block(patches, torch.serialization, "_open_zipfile_writer", "writes a file", _is_path)
        patches.wrap(torch.nn.parameter.UninitializedTensorMixin, "materialize", _refusing_to_build)
        if dynamo := sys.modules.get("torch._dynamo"):
            # A second batch size would make all later code of the user's be compiled for any size.
            self._undo.enter_context(dynamo.config.patch(automatic_dynamic_shapes=False))
            self._undo.callback(_forget_compiles, dynamo, _count_compiles(dynamo))

    def restore(self) -> None:
        for iterator in list(self._iterators):
            self._undo.callback(stop_workers, iterator)
        self._undo.close()

    def _save_attributes(self, tensor: Any) -> None:
        """A step can give a tensor other memory, another gradient, or a history."""
        data, is_leaf, requires_grad = tensor.data, tensor.is_leaf, tensor.requires_grad
        grad = tensor.grad if is_leaf else None

        def restore() -> None:
            if is_leaf and not tensor.is_leaf:
                tensor.detach_()
            if _place_of(tensor) != _place_of(data):
                tensor.data = data
            if is_leaf and (tensor.grad is not grad or tensor.requires_grad != requires_grad):
                tensor.grad = grad
                tensor.requires_grad_(requires_grad)

        self._undo.callback(restore)
        if not tensor.is_inference():  # or a backward pass that is still to come would be refused
            self._undo.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))

    def _noting_workers(self, start: Function) -> Function:
        def wrapper(loader: Any) -> Any:
            iterator = start(loader)
            self._iterators.add(iterator)
            return iterator

        return wrapper


def _is_plain(tensor: Any) -> bool:
    """Whether one block of memory holds all of it. A sparse tensor has several."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_nested)


def _place_of(tensor: Any) -> object:
    if not _is_plain(tensor):
        return None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _memory_of(tensor: Any) -> tuple[object, Any]:
    """A key that views of the same memory share, and a tensor of all that memory."""
    if not _is_plain(tensor):
        return ("tensor", id(tensor)), tensor
    storage = tensor.untyped_storage()
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
    return (tensor.device, storage.data_ptr(), storage.nbytes()), whole


def _refill(memory: Any, saved: Any) -> None:
    """Memory that has not changed is not written to, since it may be mapped from a file."""
    if not (_is_plain(memory) and memory.is_cpu and torch.equal(memory, saved)):
        with torch.no_grad():
            memory.copy_(saved)


def _is_path(target: Any) -> bool:
    return not hasattr(target, "write")


def _refusing_to_build(_: Function) -> Function:
    def wrapper(*_: Any, **__: Any) -> None:
        raise UpliftError(
            "A lazy module has no weights yet, and making them could not be undone. "
            "Run one batch through the model first."
        )

    return wrapper


def _count_compiles(dynamo: Any) -> int:
    return int(dynamo.utils.counters["stats"]["unique_graphs"])


def _forget_compiles(dynamo: Any, before: int) -> None:
    """Ours would count towards the limit past which the user's code is no longer compiled."""
    if _count_compiles(dynamo) > before:
        dynamo.reset()

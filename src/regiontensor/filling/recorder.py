"""Collecting the copies that running code makes into real tensors, so that one plan can make them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from regiontensor.compat import DispatchMode, local_tensor, pop_mode, push_mode, top_mode, without_overrides
from regiontensor.errors import CheckpointError
from regiontensor.filling.copies import Copies, Copy, Place, is_plain, place, storage_of
from regiontensor.filling.wrappers import inner_tensors, with_inner, with_memory, wraps
from regiontensor.regions.layout import covering, layout_of, with_layout
from regiontensor.regions.operations import map_arguments, tensors_in
from regiontensor.runtime.plan import Plan
from regiontensor.trace.tensor import RegionTensor, current, intercepted, new
from regiontensor.trace.wrapping import is_wrapper, meta_tensor

Tensor: Any = torch.Tensor
_SHAPE = Tensor.shape.__get__

_NEED_NO_VALUES = frozenset(
    {
        *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "storage_offset", "element_size"),
        *("is_contiguous", "is_floating_point", "is_complex", "requires_grad_", "detach"),
    }
)
_VIEWS = frozenset(
    {
        *("view", "view_as", "narrow", "select", "t", "transpose", "permute", "squeeze", "unsqueeze", "unflatten"),
        *("chunk", "split", "unbind", "diagonal"),
    }
)
"""A function that is in neither set is taken to read and write its operands. That is slower, and never wrong."""


class _CompiledCalls(DispatchMode):
    """Passes on the operators that TorchScript and C++ call, which no function mode sees."""

    def __init__(self, call: Callable[[Any, str, Any, Any], Any]) -> None:
        super().__init__()
        self._call, self._is_off = call, False

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if self._is_off:
            return operator(*arguments, **(keywords or {}))
        return self._call(operator, "", arguments, keywords or {})

    def call_unseen(self, function: Any, name: str, arguments: Any, keywords: Any) -> Any:
        """Leaving the stack is faster than passing operators on, but only the top mode can."""
        was_off, self._is_off = self._is_off, True
        if on_top := top_mode() is self:
            pop_mode(None)
        try:
            return self._call(function, name, arguments, keywords)
        finally:
            self._is_off = was_off
            if on_top:
                push_mode(self)


class Recorder(TorchFunctionMode):
    """While it is on, `copy_` into a real tensor is postponed until something uses that storage.

    From that use on, the storage is written eagerly. If it is one of `guarded`, `undo` restores it.

    Args:
        tensors: Gives the target's tensors by name, as they are at that moment.
    """

    def __init__(
        self, copies: Copies, guarded: Iterable[torch.Tensor], tensors: Callable[[], Mapping[str, torch.Tensor]]
    ) -> None:
        super().__init__()
        self._copies, self._tensors = copies, tensors
        self._guarded = {storage_of(inner): inner for tensor in guarded for inner in _unwrapped(tensor)}
        self._names: dict[object, dict[str, torch.Tensor]] = {}
        self._pending: dict[object, list[Copy]] = {}
        self._borrowers: dict[object, list[object]] = {}
        """For the storage of a real source, the storages whose pending copies read it."""
        self._used: set[object] = set()
        self._backups: dict[Place, tuple[torch.Tensor, torch.Tensor]] = {}
        self._outside_tracing, self._compiled = outside_tracing(), _CompiledCalls(self.call)
        self.written: set[Place] = set()

    @contextmanager
    def on(self) -> Iterator[None]:
        push_mode(self._compiled)  # `with` would also set flags for the whole process
        try:
            with self:
                yield
        finally:
            pop_mode(None)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not keywords and (not arguments or (len(arguments) == 1 and type(arguments[0]) is bool)):
            return function(*arguments)  # such as `no_grad`, twice for each parameter
        if function == _SHAPE:  # as often
            return function(*arguments)
        return self._compiled.call_unseen(function, getattr(function, "__name__", ""), arguments, keywords or {})

    def call(self, function: Any, name: str, arguments: Any, keywords: Any) -> Any:
        with without_overrides():
            if arguments and isinstance(arguments[0], torch.Tensor) and not isinstance(arguments[0], RegionTensor):
                if (result := self._without_values(function, name, *arguments, **keywords)) is not NotImplemented:
                    return result
            operands = [] if name in _NEED_NO_VALUES else tensors_in(arguments, keywords)
            if sum(map(self._use, operands)):
                arguments, keywords = map_arguments(self._with_memory, torch.Tensor, (arguments, keywords))
        if name in _NEED_NO_VALUES or any(isinstance(operand, RegionTensor) for operand in operands):
            return function(*arguments, **keywords)
        with self._outside_tracing():
            return function(*arguments, **keywords)

    def _without_values(self, function: Any, name: str, tensor: torch.Tensor, /, *rest: Any, **keywords: Any) -> Any:
        """The result of a call that copies into `tensor`, views it or describes it, and else `NotImplemented`."""
        if name == "__get__" and tensor.is_meta and storage_of(_unwrapped(tensor)[0]) in self._guarded:
            # It is about to get memory. BatchNorm asks for its counter's device to learn whether that has a value.
            if function == Tensor.is_meta.__get__:
                return False
            if function == Tensor.device.__get__ and (tensor.ndim or tensor.dtype != torch.int64):
                return self._copies.device_of(tensor)
        elif name == "module_load" and not keywords.get("assign"):
            return tensor.detach() if self._copy(tensor, rest[0]) else NotImplemented
        elif name == "copy_" and rest and isinstance(rest[0], torch.Tensor):
            return tensor if self._copy(tensor, rest[0]) else NotImplemented
        elif not is_plain(tensor):
            return NotImplemented
        elif tensor.is_meta and function == Tensor.data.__set__ and not rest[0].is_meta:
            # Torch cannot move a tensor off the meta device in this way, so it gets the layout now and values later.
            tensor.data = meta_tensor(layout_of(rest[0])._replace(offset=0))
            self._guarded[storage_of(tensor)] = tensor
            self._copy(tensor, rest[0])
            return None
        elif name in ("fill_", "zero_") and tensor.is_meta and not tensors_in(rest, keywords):
            self._copy(tensor, function(torch.empty((), dtype=tensor.dtype, device="cpu"), *rest, **keywords))
            return tensor
        elif name == "__setitem__" and _is_basic(rest[0]) and isinstance(rest[1], torch.Tensor):
            return None if self._copy(tensor.detach()[rest[0]], rest[1]) else NotImplemented
        elif name in _VIEWS or (name == "__getitem__" and _is_basic(rest[0])):
            return function(tensor, *rest, **keywords)
        return NotImplemented

    def _copy(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        """Take on `tensor.copy_(source)`, unless it is one for eager to make or to refuse."""
        storage, where = storage_of(tensor), place(tensor)
        if wraps(local_tensor(tensor)) or wraps(source):
            return self._copy_wrapped(tensor, source)
        if storage not in self._guarded and not is_plain(local_tensor(tensor)):
            return False
        if source.shape != tensor.shape:
            if source.ndim > tensor.ndim:
                return False
            source = intercepted(source.expand, tensor.shape)
        if isinstance(source, RegionTensor):
            source = new(current(source))
        elif place(source) == where:
            return True
        elif storage_of(source) in self._pending or storage_of(source) in self._used:
            self._use(source)
            source = self._with_memory(source).detach().clone()
        else:
            source = source.detach()
            self._borrowers.setdefault(storage_of(source), []).append(storage)
        # An alias, since `tensor` may get other memory before the copy is made.
        self.postpone(Copy("", tensor.detach() if is_plain(tensor) else tensor, where, source))
        return True

    def _copy_wrapped(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        if source.shape != tensor.shape:
            return False
        if self._use(source):
            source = self._with_memory(source)
        name = next(iter(self._holders(storage_of(_unwrapped(tensor)[0]))), "a tensor of a hook")
        source = with_inner(source, lambda each: each if isinstance(each, RegionTensor) else each.detach().clone())
        for copy in self._copies.unwrapped(Copy(name, tensor, place(tensor), source), ()):
            self.postpone(copy)
        self.written.add(place(tensor))
        return True

    def postpone(self, copy: Copy) -> None:
        storage = storage_of(copy.tensor)
        self.written.add(copy.place)
        self._pending.setdefault(storage, []).append(copy)
        self._release(storage)
        if storage in self._used:
            self._use(copy.tensor)

    def _release(self, storage: object) -> None:
        """Let `storage` be written: the pending copies that read it get values of their own."""
        for borrower in dict.fromkeys(self._borrowers.pop(storage, ())):
            for index, copy in enumerate(pending := self._pending.get(borrower, [])):
                if storage_of(copy.source) is storage:
                    pending[index] = copy._replace(source=copy.source.clone())

    def _use(self, tensor: torch.Tensor) -> bool:
        """Let eager read and write `tensor`. True if it is on the meta device, and has memory elsewhere."""
        if wraps(local_tensor(tensor)):
            return sum(map(self._use, _unwrapped(tensor))) > 0
        if not is_plain(local_tensor(tensor)):
            return False
        storage = storage_of(tensor)
        self._release(storage)
        if storage not in self._pending and storage not in self._guarded:
            return False
        copies = self._named(storage, self._pending.pop(storage, []))
        if not tensor.is_meta:
            for each in [tensor, *[copy.tensor for copy in copies]] if storage in self._guarded else ():
                self._back_up(local_tensor(each))
            self._make(copies, {})
        elif storage in self._used:
            views = [self._with_memory(copy.tensor) for copy in copies]
            self._make([copy._replace(tensor=view, place=place(view)) for copy, view in zip(copies, views)], {})
        elif copies:
            metas = {place(each): name for name, each in self._holders(storage).items()}
            self._make(copies, metas)
            if not metas or metas.keys() - self._copies.filled:
                raise CheckpointError(
                    f"A hook uses {copies[0].name!r}, which is on the meta device, before all of it is loaded. "
                    "Call `to_empty` on the module first."
                )
            self._used.add(storage_of(self._copies.view(next(iter(metas)))))
        else:
            return False
        self._used.add(storage)
        return tensor.is_meta

    def _make(self, copies: list[Copy], metas: Mapping[Place, str]) -> None:
        if copies:
            Plan(self._copies.outputs(copies, metas, eager=True)).execute()

    def _with_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta or not self._used.issuperset(map(storage_of, _unwrapped(tensor))):
            return tensor
        return with_memory(tensor, [self._copies.view(place(inner)) for inner in _unwrapped(tensor)])

    def _back_up(self, tensor: torch.Tensor) -> None:
        view = with_layout(tensor.data, covering(layout_of(tensor))) if tensor.numel() else None
        if view is not None and place(view) not in self._backups:
            self._backups[place(view)] = view, view.clone()

    def _holders(self, storage: object) -> dict[str, torch.Tensor]:
        """The target's tensors that view `storage`."""
        if storage not in self._names:
            self._names = {}
            for name, tensor in self._tensors().items():
                for inner in _unwrapped(tensor):
                    self._names.setdefault(storage_of(inner), {})[name] = inner
        return self._names.setdefault(storage, {})

    def _named(self, storage: object, copies: list[Copy]) -> list[Copy]:
        name = next(iter(self._holders(storage)), "a tensor of a hook") if copies else ""
        return [Copy(name, *copy[1:]) for copy in copies]

    def pending(self) -> list[Copy]:
        return [copy for storage, copies in self._pending.items() for copy in self._named(storage, copies)]

    def undo(self) -> list[Copy]:
        """Restore the guarded memory that was used. Gives the copies that put its present values back."""
        views = [view for view, _ in self._backups.values()]
        again = [Copy("a tensor that a hook used", view, place(view), view.clone()) for view in views]
        while self._backups:
            view, old = self._backups.popitem()[1]
            view.copy_(old)
        return again


def outside_tracing() -> Callable[[], AbstractContextManager[object]]:
    """Hooks allocate memory for parameters, which `tracing()` would make symbolic. Otherwise they keep their modes."""
    return without_overrides if is_wrapper(torch.empty(1, device="cpu")) else nullcontext


def _unwrapped(tensor: torch.Tensor) -> list[torch.Tensor]:
    local = local_tensor(tensor)
    return list(inner_tensors(local).values()) if wraps(local) else [tensor]


def _is_basic(index: object) -> bool:
    """Whether indexing by it gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    bounds = [(part.start, part.stop, part.step) if isinstance(part, slice) else (part,) for part in parts]
    return all(bound is None or bound is ... or type(bound) is int for each in bounds for bound in each)

"""The tensors in a `torch.save` file, with their names, strides and shared storages."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats.archives import Archive, Record, read_legacy, read_zip, storage_dtype
from regiontensor.formats.arrays import array_dtype, is_array, read_array
from regiontensor.formats.headers import Checkpoint, Pickled, checked_naturals, checked_shape, is_row_major, parsing
from regiontensor.formats.pickles import StandIn, dtype_of, plain_sizes
from regiontensor.io.file import File
from regiontensor.regions.layout import Layout
from regiontensor.regions.sources import Extent, Source, Unreadable

OBJECT_LIMIT = 2_000_000
"""Containers and tensors, counted once for each path to them: a few shared lists can spell billions of names."""

_REBUILD = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_VERSIONS = "_metadata"
_CONTAINERS = (StandIn, dict, list, tuple)


class View(NamedTuple):
    storage: Record
    layout: Layout


def read_torch_save(file: File, zipped: bool) -> Checkpoint:
    with file.open() as reader, parsing(file, "what torch.save wrote", untyped=True):
        archive = read_zip(file, reader, 0, file.size) if zipped else read_legacy(file, reader)
        tensors, objects, versions = _named_values(file, archive.root)
        views_of = {
            tensor: _array_view(file, tensor) if is_array(tensor) else view_of(archive, tensor)
            for tensor in dict.fromkeys(tensors.values())
        }
        pickled = {tensor: Pickled(object(), *_autograd_flags(tensor)) for tensor in views_of}
    sources: dict[str, Source] = {}
    sharing: dict[Record, dict[str, Layout]] = {}
    for name, tensor in tensors.items():
        view = views_of[tensor]
        if isinstance(view, str):
            sources[name] = Source(name, (), torch.uint8, Unreadable(f"{name!r} in {file.name} {view}"))
        elif 0 in view.layout.shape:
            sources[name] = Source(name, view.layout.shape, view.layout.dtype, view.storage.extent)
        else:
            sharing.setdefault(view.storage, {})[name] = view.layout
    for storage, layouts in sharing.items():
        sources.update(dict.fromkeys(layouts, _source(storage, layouts)))
    checkpoint = Checkpoint((name, sources[name]) for name in tensors)
    checkpoint.pickled = {name: pickled[each] for name, each in tensors.items() if isinstance(views_of[each], View)}
    checkpoint.objects, checkpoint.versions = objects, versions
    return checkpoint


def _array_view(file: File, array: StandIn) -> View:
    data, layout = read_array(file, array)
    return View(Record(Extent(data, 0), data.size), layout)


def _unwrapped(tensor: StandIn) -> tuple[str, tuple[Any, ...]]:
    """How torch rebuilds it, and from what, leaving aside a subclass or attributes."""
    kind, arguments = tensor.name.rpartition("._rebuild_")[2], tensor.arguments
    return _unwrapped(arguments[0](*arguments[2])) if kind in ("from_type", "from_type_v2") else (kind, arguments)


def _autograd_flags(tensor: StandIn) -> tuple[bool, bool]:
    """Whether it is a parameter, and whether it requires a gradient."""
    kind, arguments = _unwrapped(tensor)
    if kind in ("parameter", "parameter_with_state"):
        return True, arguments[1] is True
    return False, kind in ("tensor_v2", "tensor_v3") and arguments[4] is True


def _source(storage: Record, layouts: dict[str, Layout]) -> Source:
    for name, (shape, strides, _, dtype, conjugate, negative) in layouts.items():
        covers = math.prod(shape) * dtype.itemsize == storage.size and is_row_major(shape, strides)
        if covers and not conjugate and not negative:
            return Source(name, shape, dtype, storage.extent, layouts if len(layouts) > 1 else None)
    dtype = min((layout.dtype for layout in layouts.values()), key=lambda dtype: dtype.itemsize)
    return Source(next(iter(layouts)), (storage.size // dtype.itemsize,), dtype, storage.extent, layouts)


def view_of(archive: Archive, tensor: StandIn) -> View | str:
    """What a pickled tensor views, or else why its values cannot be had."""
    kind, arguments = _unwrapped(tensor)
    if kind in ("parameter", "parameter_with_state"):
        return view_of(archive, arguments[0])
    if kind not in ("tensor", "tensor_v2", "tensor_v3", "device_tensor_from_cpu_tensor"):
        return f"is not a plain dense tensor (torch rebuilds it as {kind}). Leave it out, or read it with torch.load."
    if kind == "device_tensor_from_cpu_tensor":
        view = view_of(archive, arguments[0])
        unchanged = isinstance(view, str) or view.layout.dtype == dtype_of(arguments[1])
        return view if unchanged else "is cast as it is loaded. Leave it out, or read it with torch.load."
    reference, offset, shape, strides, *rest = arguments
    _, storage_class, key, _, _, *legacy_view = reference.arguments
    if legacy_view and legacy_view[0]:  # Before torch 0.4, a storage could be part of another.
        offset += legacy_view[0][1]
    dtype = dtype_of(rest[2]) if kind == "tensor_v3" else storage_dtype(storage_class)
    if dtype is None:
        return f"has dtype {rest[2].name}, which torch {torch.__version__} lacks. Leave it out, or upgrade torch."
    flags = rest[-1] if len(rest) > 2 and isinstance(rest[-1], dict) else {}
    shape, strides = checked_shape(plain_sizes(shape)), checked_naturals(strides)
    checked_naturals([offset])
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = archive.storages[key]
    if 0 not in shape and (last + 1) * dtype.itemsize > storage.size:
        raise ValueError(f"a tensor of shape {shape} reaches past the end of its storage")
    return View(storage, Layout(shape, strides, offset, dtype, bool(flags.get("conj")), bool(flags.get("neg"))))


def _named_values(file: File, root: Any) -> tuple[dict[str, StandIn], list[str], dict[str, object]]:
    """Each tensor under the dotted path to it, the paths of the largest parts without one, and modules' versions.

    A file that is one bare tensor names it after itself.
    """
    tensors: dict[str, StandIn] = {}
    objects: list[str] = []
    versions: dict[str, object] = {}
    ancestors: set[int] = set()
    # Objects that refer to each other have endless paths between them, so those that led to no tensor are passed over.
    barren: dict[int, Any] = {}  # It holds them, so that no other object gets the same id.
    visits = 0

    def spelled(path: tuple[str, ...]) -> str:
        return ".".join(path) if path else os.path.splitext(file.base_name)[0]

    def visit(value: Any, path: tuple[str, ...]) -> None:
        nonlocal visits
        visits += 1
        if visits > OBJECT_LIMIT:
            raise CheckpointError(
                f"{file.name} holds over {OBJECT_LIMIT:,} objects, the limit. Save its tensors on their own."
            )
        if _is_tensor(value):
            if tensors.setdefault(name := spelled(path), value) is not value:
                raise CheckpointError(f"{file.name} holds two tensors whose dotted name is {name!r}. Rename one.")
        elif id(value) not in ancestors and id(value) not in barren:
            found, earlier, others = len(tensors), len(objects), []
            ancestors.add(id(value))
            if isinstance(value, StandIn):
                for module, entry in _children(_attributes(value.state).get(_VERSIONS)):
                    plain = {key: item for key, item in _children(entry) if not isinstance(item, StandIn)}
                    versions[".".join(filter(None, (*path, _spell(module))))] = plain
            for key, child in _children(value):
                before = len(tensors)
                if isinstance(child, _CONTAINERS):
                    visit(child, path if key in _MODULE_PARTS and _is_module(value) else (*path, _spell(key)))
                # An empty value holds nothing to lose, but a module may count on it in its extra state.
                if len(tensors) == before and ((child is not None and child != {}) or _is_extra_state(path)):
                    others.append(key)
            ancestors.remove(id(value))
            if len(tensors) == found:
                barren[id(value)] = value
            elif _is_module(value):  # Its class and settings are values too. Its children are part of it.
                objects[earlier:] = [spelled(path)]
            else:
                objects.extend(spelled((*path, _spell(key))) for key in others)

    visit(root, ())
    return tensors, objects, versions


def _is_extra_state(path: tuple[str, ...]) -> bool:
    return any(part.endswith("_extra_state") for part in path)


def _is_tensor(value: Any) -> bool:
    if not isinstance(value, StandIn):
        return False
    return value.name.startswith(_REBUILD) or (is_array(value) and array_dtype(value) is not None)


def _spell(key: Any) -> str:
    if isinstance(key, StandIn):  # An enum or a path, say. Its default text would hold an address.
        return ".".join(map(_spell, key.arguments)) or key.name
    return ".".join(map(_spell, key)) if isinstance(key, tuple) else str(key).encode(errors="replace").decode()


def _is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and isinstance(value.state, dict) and "_modules" in value.state


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if not isinstance(value, StandIn):
        return ()
    if _is_module(value):  # So that its tensors are named as in its state dict.
        skipped = value.state.get("_non_persistent_buffers_set", ())
        skipped = skipped.arguments[0] if isinstance(skipped, StandIn) else skipped
        parts = {part: dict(_children(value.state.get(part))) for part in _MODULE_PARTS}
        return [(part, {key: item for key, item in parts[part].items() if key not in skipped}) for part in parts]
    if value.name == "collections.OrderedDict" and value.arguments:  # As Python 2 pickled it.
        return list(map(tuple, value.arguments[0]))
    attributes = {key: item for key, item in _attributes(value.state).items() if key != _VERSIONS}
    # Some dicts keep each entry as an attribute too.
    children = attributes | value.entries | dict(enumerate(value.elements))
    return children.items() or enumerate(value.arguments)


def _attributes(state: Any) -> dict[Any, Any]:
    match state:
        case dict():
            return state
        case (dict() | None as plain, dict() as slots):
            return (plain or {}) | slots
        case list() | tuple():  # From a `__getstate__`, as of a frozen dataclass with slots, that keeps no names.
            return dict(enumerate(state))
    return {}

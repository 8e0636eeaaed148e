"""Wrapper subclasses like those of torchao: one that passes its values on, and one that quantises them."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    names = ()

    def __new__(cls, first, *rest):
        dtype = rest[0].dtype if rest else first.dtype
        return torch.Tensor._make_wrapper_subclass(cls, first.shape, dtype=dtype, device=first.device)

    def __init__(self, *inner):
        vars(self).update(zip(self.names, inner))

    def __tensor_flatten__(self):
        return list(self.names), None

    @classmethod
    def __tensor_unflatten__(cls, inner, settings, shape, strides):
        return cls(*[inner[name] for name in cls.names])

    def __repr__(self):
        return type(self).__name__


class Passing(Wrapper):
    names = ("inner",)
    _KEEP = (aten.detach, aten.clone, aten.slice, aten.view, aten.split, aten.new_zeros, aten.empty_like)

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments, keywords=None):
        result = operator(*tree_map_only(cls, lambda each: each.inner, arguments), **(keywords or {}))
        if operator is aten.copy_.default:
            return arguments[0]
        return tree_map_only(torch.Tensor, cls, result) if operator.overloadpacket in cls._KEEP else result


class Quantised(Wrapper):
    """A matrix of int8 codes, with a scale for each row."""

    names = ("codes", "scale")

    @classmethod
    def of(cls, weight):
        scale = weight.abs().amax(1, keepdim=True) / 127
        return cls((weight / scale).round().to(torch.int8), scale)

    def take(self, source):
        source = source if isinstance(source, Quantised) else Quantised.of(source)
        self.codes.copy_(source.codes)
        self.scale.copy_(source.scale)

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments, keywords=None):
        tensor, *rest = arguments
        if operator is aten.copy_.default and isinstance(tensor, Quantised):
            tensor.take(rest[0])
            return tensor
        if operator in (aten.detach.default, aten.clone.default):
            return cls(operator(tensor.codes), operator(tensor.scale))
        if operator is aten.slice.Tensor:
            return cls(operator(tensor.codes, *rest), tensor.scale if rest[0] else operator(tensor.scale, *rest))
        return operator(*tree_map_only(cls, lambda each: each.codes * each.scale, arguments), **(keywords or {}))


def contents(tensor):
    """The class and the bytes of a tensor, and of all that is inside it."""
    if hasattr(tensor, "to_local"):
        return contents(tensor._local_tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        return type(tensor).__name__, {name: contents(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]}
    return tensor.dtype, tensor.shape, tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def all_contents(state):
    return {name: contents(tensor) for name, tensor in state.items()}

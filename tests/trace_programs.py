"""Random programs, as Python source, that run line by line on real and on symbolic tensors."""

import copy
import functools
import math
import random
import re
import warnings

import numpy as np
import torch

import regiontensor as rt
from regiontensor.testing import assert_same_bits, first_difference

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *FLOATS, *INTEGERS, torch.bool]
MODULES = {"torch": torch, "F": torch.nn.functional, "np": np, "copy": copy, "inf": math.inf}
STORED = 4096
LARGEST = 1500
UNDEFINED = re.compile("result is undefined|no one result")
"""Writes whose result in eager depends on the order in which a kernel visits elements are refused."""

EITHER_ERROR = re.compile(r"index_select|embedding|narrow_copy|index_fill|__setitem__.*np\.array")
"""For an index out of range, eager's kind of error depends on which of its kernels runs."""


class Program:
    def __init__(self, stored):
        self.lines, self.names = [], []
        self.eager, self.traced = (
            {
                **MODULES,
                "leaf": functools.partial(_leaf, tensors),
                "real": functools.partial(_leaf, stored[0]),
                "symbolically": symbolically,
            }
            for tensors, symbolically in zip(stored, (lambda make: make(), rt.tracing()(lambda make: make())))
        )

    def __str__(self):
        return "\n".join(self.lines)

    def step(self, template, seed):
        """Whether the line ran without an error."""
        return self.run(template.format_map(Fields(self, random.Random(seed))))

    def run(self, source):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        code = compile(source, "<program>", "eval")
        traced = _outcome(code, self.traced)
        if isinstance(traced, rt.UnsupportedRegionOp) and UNDEFINED.search(str(traced)):
            self.lines[-1] = f"# refused: {source}"
            return False
        eager = _outcome(code, self.eager)
        if isinstance(eager, Exception) or isinstance(traced, Exception):
            self.lines[-1] = f"# fails: {source}"
            kinds = {type(traced), type(eager)}
            if len(kinds) > 1 and not (kinds == {IndexError, RuntimeError} and EITHER_ERROR.search(source)):
                cause = traced if isinstance(traced, Exception) else None
                raise AssertionError(f"{self}\neager: {eager!r:.300}\ntraced: {traced!r:.300}") from cause
            return False
        self._keep(name, traced, eager)
        return True

    def _keep(self, name, traced, eager):
        if isinstance(eager, (tuple, list)):
            assert len(traced) == len(eager), str(self)
            for index, pair in enumerate(zip(traced, eager)):
                self._keep(f"{name}_{index}", *pair)
        elif not isinstance(eager, torch.Tensor):
            assert repr(traced) == repr(eager), f"{self}\n{traced!r} instead of {eager!r}"
        else:
            assert _layout(traced) == _layout(eager), f"{self}\n{name}: {_layout(traced)} instead of {_layout(eager)}"
            if not isinstance(traced, rt.RegionTensor):
                assert first_difference(traced, eager) is None, str(self)
            elif eager.numel() <= LARGEST and eager.ndim <= 5 and name.count("_") < 2 and len(self.names) < 24:
                if not any(traced is self.traced[known] for known in self.names):
                    self.traced[name], self.eager[name] = traced, eager
                    self.names.append(name)

    def check(self, seed):
        """Load every tensor, whole and in a shard. Now and then the tiles are tiny, and threads share them."""
        chance = random.Random(seed)
        options = {"buffer_size": chance.choice([500, 4000]), "threads": chance.choice([1, 1, 3])}
        options = options if chance.random() < 0.1 else {}
        shards = {name: tuple(map(functools.partial(_part, chance), self.eager[name].shape)) for name in self.names}
        try:
            for boxes in dict.fromkeys(self.names, ()), dict(list(shards.items())[-3:]):
                assert_same_bits(self.traced, self.eager, boxes, **options)
        except Exception as error:
            raise AssertionError(f"{self}\n{options}: {error}") from error

    def deferred(self):
        return rt.RemapLoadPlanner({name: self.traced[name] for name in self.names}).plan().deferred


def _leaf(tensors, dtype, start, shape):
    return tensors[str(dtype)][start : start + math.prod(shape)].view(shape).clone()


def _outcome(code, namespace):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return eval(code, namespace)
    except Exception as error:
        return error


def _layout(tensor):
    # The strides of an empty tensor may differ. Only `view(dtype)` looks at them.
    return tensor.shape, tensor.dtype, tensor.numel() and tensor.stride()


def _part(chance, size):
    start = chance.randrange(size or 1)
    return slice(start, chance.randint(min(start + 1, size), size))


class Fields:
    """Fills in a template. Arguments usually suit the tensor `{x}`, and now and then are wrong.

    A field has one value throughout a template. A digit after its name draws another.
    """

    def __init__(self, program, chance):
        self.program, self.chance, self.drawn = program, chance, {}

    def __getitem__(self, field):
        if field not in self.drawn:
            self.drawn[field] = getattr(self, field.rstrip("0123456789"))()
        return self.drawn[field]

    def _rarely(self):
        return self.chance.random() < 0.03

    def _any_shape(self, ranks):
        sizes = [0, *[1] * 5, *[2] * 8, *[3] * 6, *[4] * 8, 5, 5, 6, 6, 6, 8, 9, 12, 35]
        while math.prod(shape := self.chance.choices(sizes, k=self.chance.choice(ranks))) > LARGEST // 4:
            pass
        return shape

    def _tensor(self, kind, shape, dtype):
        order = list(range(len(shape)))
        if self.chance.random() < 0.3:
            self.chance.shuffle(order)
        if math.prod(shape) > STORED - 50:
            shape = [1] * len(shape)
        source = f"{kind}({dtype}, {self.chance.randrange(50)}, {[shape[dimension] for dimension in order]})"
        return source if order == sorted(order) else f"{source}.permute({np.argsort(order).tolist()})"

    def _choose(self, ranks=(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4), dtypes=DTYPES):
        eager = self.program.eager
        fitting = [name for name in self.program.names if eager[name].ndim in ranks and eager[name].dtype in dtypes]
        if not fitting or self.chance.random() < 0.05:
            self.program.run(self._tensor("leaf", self._any_shape(ranks), self.chance.choice(dtypes)))
            name = f"t{len(self.program.lines) - 1}"
            fitting = [name] if name in eager else self.program.names
        name = self.chance.choice([*fitting, *fitting[-2:] * 3])
        self.drawn["x"], self.tensor = name, eager[name]
        return name

    # Each of these is `{x}`, and comes first in its template.
    x = _choose
    vector = functools.partialmethod(_choose, ranks=[1])
    matrix = functools.partialmethod(_choose, ranks=[2])
    batch = functools.partialmethod(_choose, ranks=[2, 3, 4])
    image = functools.partialmethod(_choose, ranks=[3, 4])
    integers = functools.partialmethod(_choose, dtypes=INTEGERS)
    floats = functools.partialmethod(_choose, dtypes=FLOATS)

    @property
    def _shape(self):
        self["x"]
        return list(self.tensor.shape)

    def _operand(self, shape, dtype=None):
        """A tensor made earlier, which may alias `{x}`, or a new symbolic or real one."""
        eager = self.program.eager
        known = [name for name in self.program.names if list(eager[name].shape) == shape]
        known = [name for name in known if dtype in (None, eager[name].dtype)]
        if known and self.chance.random() < 0.4:
            return self.chance.choice(known)
        dtype = dtype or (self.tensor.dtype if self.chance.random() < 0.6 else self.dtype())
        return self._tensor(self.chance.choice(["leaf", "leaf", "real"]), shape, dtype)

    def same(self):
        return self._operand(self._shape)

    def twin(self):
        return self._operand(self._shape, self.tensor.dtype)

    def _smaller(self):
        shape = [size if self.chance.random() < 0.75 else 1 for size in self._shape]
        return [*shape, 7] if self._rarely() else shape[self.chance.choice([0, 0, 0, 1, len(shape)]) :]

    def fitting(self):
        """Broadcasts to the shape of `{x}`."""
        return self._operand(self._smaller())

    def y(self):
        """Broadcasts with `{x}`."""
        return self._operand(self.expanded() if self.chance.random() < 0.15 else self._smaller())

    def integer_operand(self):
        return self._operand(self._smaller(), self.chance.choice(INTEGERS))

    def mask(self):
        return self._operand(self._smaller(), torch.bool)

    def element(self):
        self["x"]
        return self._operand([], self.tensor.dtype)

    def small(self):
        return self._operand(self._any_shape([1, 2, 2])) if self._shape is not None else None

    def joinable(self):
        shape, dimension = self._shape, self["dim"]
        if -len(shape) <= dimension < len(shape):
            shape[dimension] = self.chance.randrange(4)
        return self._operand([0] if self._rarely() else shape)

    def dim(self):
        rank = max(len(self._shape), 1)
        return rank if self._rarely() else self.chance.randrange(-rank, rank)

    def new_dim(self):
        return self.chance.randint(-len(self._shape) - 1, len(self._shape) + self._rarely())

    def other_dim(self):
        rank = len(self._shape)
        return (self["dim"] + self.chance.randrange(1, rank)) % rank if rank > 1 else 0

    def dims(self):
        return self.permutation()[: self.chance.randint(0, 3)]

    def permutation(self):
        return self.chance.sample(range(len(self._shape)), len(self._shape)) + [0] * self._rarely()

    def size(self):
        shape, dimension = self._shape, self["dim"]
        return shape[dimension] if -len(shape) <= dimension < len(shape) else 1

    def index(self):
        return self["size"] if self._rarely() else self.chance.randrange(-self["size"], max(self["size"], 1))

    def start(self):
        return self.chance.randint(0, self["size"])

    def length(self):
        return self.chance.randint(0, self["size"] - self["start"] + self._rarely())

    def before(self):
        """The slices that lead up to `{dim}`."""
        return "slice(None), " * (self["dim"] % max(len(self._shape), 1))

    def indices(self):
        size = max(self["size"], 1)
        runs = [range(size)[_part(self.chance, size)][:: self.chance.choice([1, 1, 2, -1])] for _ in range(3)]
        choices = [index for run in runs for index in run], self.chance.sample(range(size), size), [-1, size - 1]
        return self.chance.choices(choices, [4, 4, 1])[0] + [size] * self._rarely()

    def flags(self):
        return [self.chance.random() < 0.6 for _ in range(self["size"] + self._rarely())]

    def _subscripts(self, draw):
        parts = [draw(size) for size in self._shape]
        if self.chance.random() < 0.3:
            first = self.chance.randint(0, len(parts))
            parts[first : self.chance.randint(first, len(parts))] = ["..."]
        if self.chance.random() < 0.2:
            parts.insert(self.chance.randint(0, len(parts)), "None")
        return f"({''.join(f'{part}, ' for part in parts)})"

    def _basic(self, size):
        part, step = _part(self.chance, size), self.chance.choice([1, 1, 2, 3])
        choices = (
            "slice(None)",
            f"slice({part.start}, {part.stop}, {step})",
            part.start - size,
            f"np.int64({part.start})",
        )
        return self.chance.choices(choices, [4, 6, 1, 0.5])[0]

    def box(self):
        return self._subscripts(self._basic)

    def advanced(self):
        def draw(size):
            indices = [self.chance.randrange(-size, size or 1) for _ in range(3)]
            kinds = indices, f"torch.tensor({indices[:2]})[:, None]", f"torch.tensor({indices[0]})", self._basic(size)
            return self.chance.choices(kinds, [3, 2, 1, 5])[0]

        return self._subscripts(draw)

    def _factors(self, number, count):
        sizes = []
        for _ in range(count - 1):
            sizes.append(self.chance.choice([size for size in range(1, 13) if number % size == 0]))
            number //= sizes[-1]
        sizes.append(number + self._rarely())
        self.chance.shuffle(sizes)
        return sizes

    def reshaped(self):
        sizes = self._factors(math.prod(self._shape), self.chance.randint(1, 4))
        return [-1, *sizes[1:]] if self.chance.random() < 0.2 else sizes

    def factors(self):
        return self._factors(self["size"], 2)

    def sections(self):
        return [self["start"], self["length"], self["size"] - self["start"] - self["length"]]

    def expanded(self):
        return [2] * self.chance.randrange(2) + [3 if size == 1 else size for size in self._shape]

    def repeats(self):
        return self.chance.choices([0, 1, 2, 3], [1, 12, 8, 3], k=len(self._shape) + self.chance.randrange(2))

    def pads(self):
        return self.chance.choices([-1, 0, 0, 1, 2], k=2 * self.chance.randint(0, len(self._shape) + self._rarely()))

    def window(self):
        """The arguments of `as_strided`, for a tensor that starts its storage."""
        sizes = self.chance.choices([1, 2, 2, 3], k=self.chance.randint(0, 3))
        room = max(math.prod(self._shape) // max(sum(sizes), 1), 1)
        return f"{sizes}, {[self.chance.randint(0, room) for _ in sizes]}, {self.chance.randint(0, room)}"

    def shape(self):
        return self._any_shape([0, 1, 2, 3])

    def count(self):
        return self.chance.randint(1, 4)

    def offset(self):
        return self.chance.randint(-3, 3)

    def number(self):
        return self.chance.choice(["2", "(-3)", "0.3", "1.7", "(-0.0)", "0", "1", "True", "1e-3", "100", "inf"])

    def dtype(self):
        return self.chance.choice(DTYPES)

    def integer_dtype(self):
        return self.chance.choice(INTEGERS)

    def memory_format(self):
        return "torch." + self.chance.choice(["contiguous_format", "preserve_format", "channels_last"])

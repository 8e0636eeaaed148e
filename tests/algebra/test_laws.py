"""One law for each function of the algebra, checked at every point of small nests."""

import itertools
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regiontensor.algebra.compress import compress, expand
from regiontensor.algebra.cover import covers
from regiontensor.algebra.join import compose, join, subtract
from regiontensor.algebra.nest import (
    Loop,
    Nest,
    advance,
    coalesce,
    comb,
    combine,
    count,
    is_ordered,
    restrict,
    select,
    shift,
    span,
    strided,
)
from regiontensor.algebra.split import (
    PIECE_LIMIT,
    TooFragmented,
    check_size,
    clip,
    cut,
    divide,
    unravel,
    with_copy,
    without_limit,
)

NUMBERS = st.integers(-12, 24)
PAIRS = st.tuples(NUMBERS, NUMBERS)
NESTS = st.builds(Nest, PAIRS, st.lists(st.builds(Loop, st.integers(1, 7), PAIRS), max_size=3).map(tuple))
COLUMNS = st.integers(0, 1)


@st.composite
def blocks(draw):
    """Ordered nests, with holes."""
    loops, reach = [], 0
    for length, hole, step in draw(st.lists(st.tuples(st.integers(2, 5), st.integers(0, 3), NUMBERS), max_size=3)):
        loops.insert(0, Loop(length, (reach + 1 + hole, step)))
        reach += (length - 1) * loops[0].steps[0]
    return Nest(draw(PAIRS), tuple(loops))


def points(*nests):
    return [
        tuple(
            start + sum(i * loop.steps[column] for i, loop in zip(index, loops)) for column, start in enumerate(starts)
        )
        for starts, loops in nests
        for index in itertools.product(*[range(loop.length) for loop in loops])
    ]


def same(nests, expected):
    return Counter(points(*nests)) == Counter(expected)


@given(st.lists(st.tuples(st.integers(1, 4), NUMBERS, NUMBERS), min_size=1, max_size=3), PAIRS)
def test_strided(dimensions, starts):
    lengths, *strides = zip(*dimensions)
    expected = [tuple(np.array(starts) + np.dot(strides, index)) for index in np.ndindex(*lengths)]
    assert points(strided(lengths, *zip(starts, strides))) == expected


@given(NESTS)
def test_count(nest):
    assert count(nest) == len(points(nest))


@given(NESTS, COLUMNS)
def test_span(nest, column):
    addresses = [point[column] for point in points(nest)]
    assert span(nest, column) == range(min(addresses), max(addresses) + 1)


@given(NESTS, COLUMNS)
def test_comb(nest, column):
    pitch, width = comb(nest, column)
    leads = [point[column] - span(nest, column).start for point in points(nest)]
    assert all((lead % pitch if pitch else lead) < width for lead in leads)


def test_a_column_has_a_narrow_comb():
    assert comb(strided((5, 3, 2), (7, (400, 40, 1))), 0) == (40, 2)


@given(PAIRS, PAIRS, st.integers(0, 5))
def test_advance(starts, steps, times):
    assert advance(starts, steps, times) == points(Nest(starts, (Loop(times + 1, steps),)))[-1]


@given(NESTS.filter(lambda nest: nest.loops), st.data())
def test_restrict(nest, data):
    axis = data.draw(st.integers(0, len(nest.loops) - 1))
    first = data.draw(st.integers(0, nest.loops[axis].length - 1))
    stop = data.draw(st.integers(first + 1, nest.loops[axis].length))
    indexed = zip(np.ndindex(*[loop.length for loop in nest.loops]), points(nest))
    assert points(restrict(nest, axis, first, stop)) == [
        point for index, point in indexed if first <= index[axis] < stop
    ]


@given(NESTS, NUMBERS)
def test_shift(nest, distance):
    assert points(shift(nest, 1, distance)) == [(a, b + distance) for a, b in points(nest)]


@given(NESTS, st.lists(COLUMNS, max_size=3))
def test_select(nest, columns):
    assert points(select(nest, columns)) == [tuple(point[column] for column in columns) for point in points(nest)]


@given(NESTS, st.lists(PAIRS, max_size=3))
def test_combine(nest, weights):
    assert points(combine(nest, weights)) == [tuple(u * a + v * b for u, v in weights) for a, b in points(nest)]


@given(NESTS, COLUMNS)
def test_with_copy(nest, column):
    assert points(with_copy(nest, column)) == [(*point, point[column]) for point in points(nest)]


@given(NESTS)
def test_coalesce(nest):
    normal = coalesce(nest)
    steps = [loop.steps[0] for loop in normal.loops]
    assert same([normal], points(nest))
    assert steps == sorted(map(abs, steps), reverse=True) and all(loop.length > 1 for loop in normal.loops)


@given(st.permutations([Loop(2, (12, 36)), Loop(3, (4, 12)), Loop(4, (1, 3)), Loop(1, (5, 5))]))
def test_coalesce_merges_loops_that_continue_each_other(loops):
    assert coalesce(Nest((0, 0), tuple(loops))).loops == (Loop(24, (1, 3)),)


@given(NESTS.map(coalesce))
def test_is_ordered(nest):
    assert is_ordered(nest) == all(first[0] < second[0] for first, second in itertools.pairwise(points(nest)))


@given(NESTS, COLUMNS, NUMBERS)
def test_cut(nest, column, threshold):
    below, above = cut(nest, column, threshold)
    assert same(below, [point for point in points(nest) if point[column] < threshold])
    assert same(above, [point for point in points(nest) if point[column] >= threshold])


@given(NESTS, COLUMNS, NUMBERS, NUMBERS)
def test_clip(nest, column, start, stop):
    inside, outside = clip(nest, column, start, stop)
    assert same(inside, [point for point in points(nest) if start <= point[column] < stop])
    assert same(inside + outside, points(nest))


@given(NESTS, st.integers(1, 30))
def test_divide(nest, divisor):
    assert same(divide(nest, divisor), [(a, *divmod(b, divisor)) for a, b in points(nest)])


@given(NESTS, st.integers(1, 6), st.integers(1, 6))
def test_unravel(nest, rows, columns):
    expected = [(a, b, *divmod(a // columns, rows), a % columns) for a, b in points(nest)]
    assert same(unravel(nest, 0, (1000, rows, columns)), expected)


@given(NESTS, COLUMNS, blocks())
def test_join(nest, column, block):
    reads = dict(points(block))
    expected = [(*point, reads[point[column]]) for point in points(nest) if point[column] in reads]
    assert same(join(nest, column, block), expected)


@given(NESTS, blocks())
def test_compose(nest, block):
    reads = dict(points(block))
    assert same(compose(nest, 1, block), [(a, reads[b]) for a, b in points(nest) if b in reads])


@given(blocks(), st.integers(1, 40), NUMBERS, blocks(), st.integers(-2, 90), st.randoms())
def test_join_with_a_nest_of_runs(outer, length, step, block, start, chance):
    """Its runs may hold the whole block, or end inside it."""
    loops = [Loop(own, (steps[0] * length, steps[1])) for own, steps in outer.loops] + [Loop(length, (1, step))]
    nest = Nest((block.starts[0] - start, outer.starts[1]), tuple(chance.sample(loops, len(loops))))
    reads = dict(points(block))
    assert same(join(nest, 0, block), [(a, b, reads[a]) for a, b in points(nest) if a in reads])


@given(NESTS, blocks())
def test_subtract(nest, block):
    taken = dict(points(block))
    assert same(subtract(nest, block), [point for point in points(nest) if point[0] not in taken])


@given(blocks(), blocks(), st.integers(-1, 1), st.integers(0, 2))
def test_covers(target, other, distance, copies):
    hits = [shift(hit, 0, distance) for hit in join(target, 0, other)]
    pieces = [*subtract(target, other), *hits * copies]
    assert covers(pieces, target) == (sorted(point[0] for point in points(*pieces)) == sorted(dict(points(target))))


@given(NESTS)
def test_expand(nest):
    addresses = expand(nest.starts[0], [(length, steps[0]) for length, steps in nest.loops])
    assert addresses.tolist() == [point[0] for point in points(nest)]


@given(st.lists(NESTS, min_size=1, max_size=3))
def test_compress(nests):
    addresses = [point[0] for point in points(*nests)]
    compressed = compress(np.array(addresses), PIECE_LIMIT)
    assert same(compressed, enumerate(addresses))
    assert len(nests) > 1 or len(compressed) == 1


def test_compress_refuses_a_long_shuffle_but_not_a_long_pattern():
    with pytest.raises(TooFragmented):
        compress(np.random.default_rng(0).permutation(1000), 4)
    for addresses in np.arange(1000).reshape(-1, 2)[:, ::-1].ravel(), np.array([7, 2, 9, *range(1000)]):
        assert same(compress(addresses, 4), enumerate(addresses))


def test_check_size():
    check_size(3, 3)
    with pytest.raises(TooFragmented):
        check_size(4, 3)


def test_without_limit():
    diagonal = Nest((0, 0), (Loop(PIECE_LIMIT + 9, (1, 0)), Loop(PIECE_LIMIT + 9, (1, 1))))
    with pytest.raises(TooFragmented):
        cut(diagonal, 0, PIECE_LIMIT + 9)
    below = without_limit(lambda nest: cut(nest, 0, PIECE_LIMIT + 9)[0], diagonal)
    assert sum(map(count, below)) == sum(range(PIECE_LIMIT + 10))
    assert max(span(piece, 0).stop for piece in below) == PIECE_LIMIT + 9


def test_the_algebra_needs_no_torch():
    modules = "regiontensor.algebra.join, regiontensor.algebra.compress, regiontensor.algebra.cover"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)

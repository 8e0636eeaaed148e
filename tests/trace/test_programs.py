"""Each operation, and random programs of them, against eager: layouts, errors and bits, whole and in shards.

REGIONTENSOR_EXAMPLES sets the number of programs in the sweep, and REGIONTENSOR_SEED their seed.
"""

import collections
import os

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from trace_programs import Program
from trace_templates import BLOCKS, DEFERRED, EAGER, EVERYTHING, QUESTIONS, VIEWS

import regiontensor as rt
from regiontensor.compat import operator_path
from regiontensor.trace import factories, replay
from regiontensor.trace.rules import elementwise
from regiontensor.trace.tensor import FUNCTION_RULES, OPERATOR_RULES

EXAMPLES = int(os.environ.get("REGIONTENSOR_EXAMPLES", 1500))
SEED = int(os.environ.get("REGIONTENSOR_SEED", 0))
SEEDS = st.integers(0, 2**64)


def step(templates):
    @rule(template=st.sampled_from(templates), arguments=SEEDS)
    def run(self, template, arguments):
        self.program.step(template, arguments)

    return run


@pytest.mark.parametrize("examples", [200, pytest.param(EXAMPLES, marks=pytest.mark.sweep)], ids=["few", "many"])
def test_programs_match_eager(stored, examples):
    class Machine(RuleBasedStateMachine):
        views, copies, constants, indexing, arithmetic, writes, rebinding = map(step, BLOCKS.values())
        more_views, more_writes = step(VIEWS), step(BLOCKS["writes"])
        others = step(DEFERRED + EAGER + QUESTIONS)

        def __init__(self):
            super().__init__()
            self.program, self.shards = Program(stored), 0

        @initialize(shards=SEEDS)
        def choose_shards(self, shards):
            self.shards = shards

        def teardown(self):
            self.program.check(self.shards)

    limits = settings(max_examples=examples, stateful_step_count=8, phases=[Phase.generate, Phase.shrink])
    run_state_machine_as_test(seed(SEED)(Machine), settings=limits)


@pytest.mark.parametrize("template", EVERYTHING)
def test_each_operation_matches_eager(stored, template):
    @settings(max_examples=12)
    @seed(SEED)
    @given(st.sampled_from(["{x}", *VIEWS]), SEEDS)
    def check(view, arguments):
        program = Program(stored)
        program.step(view, -1 - arguments)
        program.step(template, arguments)
        program.check(arguments)
        assert template in DEFERRED or not program.deferred(), str(program)

    check()


def test_every_rule_has_a_template_that_reaches_it(stored, monkeypatch):
    reached = set()

    def recording(run):
        def record(key, *arguments, **keywords):
            reached.add(key)
            return run(key, *arguments, **keywords)

        return record

    monkeypatch.setattr(rt.RegionTensor, "_dispatch", recording(rt.RegionTensor._dispatch))
    monkeypatch.setattr(factories, "compose", recording(factories.compose))
    monkeypatch.setattr(replay, "_OUTCOMES", {})
    functions = collections.defaultdict(set)
    for function, own in FUNCTION_RULES.copy().items():
        functions[own].add(function)
        monkeypatch.setitem(FUNCTION_RULES, function, recording(own))

    for template in EVERYTHING:
        assert any(Program(stored).step(template, arguments) for arguments in range(100)), f"{template} always fails"

    operators = [key for key in reached if isinstance(key, type(torch.ops.aten.add.Tensor))]
    names = {operator_path(elementwise.functional(operator) or operator)[1] for operator in operators}
    assert OPERATOR_RULES.keys() - reached == set()
    assert (elementwise.EXACT.keys() | factories.COMPOSED) - names == set()
    # These two have no counterpart in eager. test_interoperation.py has their tests.
    assert {own.__name__ for own, keys in functions.items() if not keys & reached} == {"_needs_memory", "_reduce"}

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
from trace_templates import BLOCKS, DEFERRED, DRAWS, EAGER, EVERYTHING, QUESTIONS, VIEWS

import regiontensor as rt
from regiontensor.compat import operator_path
from regiontensor.regions.costs import Waste
from regiontensor.trace import factories, history, looks, replay
from regiontensor.trace.rules import draws, elementwise, indexing
from regiontensor.trace.tensor import FUNCTION_RULES, OPERATOR_RULES

EXAMPLES = int(os.environ.get("REGIONTENSOR_EXAMPLES", 1500))
SEED = int(os.environ.get("REGIONTENSOR_SEED", 0))
SEEDS = st.integers(0, 2**64)


def step(templates):
    @rule(template=st.sampled_from(templates), arguments=SEEDS)
    def run(self, template, arguments):
        self.program.step(template, arguments)

    return run


@pytest.fixture(params=["kept", "dropped"])
def histories(request, monkeypatch):
    """These tensors are too small and their histories too short to be dropped, so the costs are made up."""
    if request.param == "dropped":

        def waste(contents, writes):
            choice = hash((contents.size, writes, *[block.nest for block in contents.blocks])) % 4
            return Waste(overhead=(choice == 0) << 40, passes=(choice == 1) << 40)

        monkeypatch.setattr(history, "waste", waste)
        monkeypatch.setattr(history, "PLAN", 1 << 40)
        monkeypatch.setattr(draws, "STEP", 0)
        monkeypatch.setattr(looks, "_LOOKS", 1)
        monkeypatch.setattr(indexing, "_FEW_WRITES", 1)
        monkeypatch.setattr(replay, "_OUTCOMES", {})
    return request.param


@pytest.mark.parametrize("examples", [200, pytest.param(EXAMPLES, marks=pytest.mark.sweep)], ids=["few", "many"])
def test_programs_match_eager(stored, histories, examples):
    class Machine(RuleBasedStateMachine):
        views, copies, constants, indexing, arithmetic, writes, rebinding = map(step, BLOCKS.values())
        more_views, more_writes = step(VIEWS), step(BLOCKS["writes"])
        others = step(DEFERRED + EAGER + DRAWS + QUESTIONS)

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
def test_each_operation_matches_eager(stored, histories, template):
    @settings(max_examples=12)
    @seed(SEED)
    @given(st.sampled_from(["{x}", *VIEWS]), SEEDS)
    def check(view, arguments):
        program = Program(stored)
        program.step(view, -1 - arguments)
        program.step(template, arguments)
        program.check(arguments)
        assert histories == "dropped" or template in DEFERRED or not program.deferred(), str(program)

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

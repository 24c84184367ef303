"""A short seeded run of the fuzzer, and proof that it can fail. `make fuzz` runs it long."""

import itertools

import pytest

from tests.fuzz.faults import FAULTS
from tests.fuzz.grammar import Recipe
from tests.fuzz.oracle import failure_text, judge, run_seed, shrink
from tests.support.marks import slow_except

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("first", slow_except(range(0, 75, 15), 0, 15, 30))
def test_random_models_match_eager(first):
    verdicts = {seed: judge(Recipe.of(seed), seed).verdict for seed in range(first, first + 15)}
    failures = [failure_text(Recipe.of(seed), seed) for seed, verdict in verdicts.items() if verdict == "WRONG"]
    assert not failures, "\n".join(failures)
    assert list(verdicts.values()).count("packed") >= 7


@pytest.mark.parametrize("part", ["hooks", "changes", "processes", "cache", "generation"])
def test_random_situations_match_eager(part):
    verdicts, failures = zip(*(run_seed(part, seed) for seed in range(10)), strict=True)
    assert not any(failures), "\n".join(failures)
    assert "packed" in verdicts


@pytest.mark.parametrize("name", FAULTS)
def test_it_finds_a_planted_fault(name):
    seeds = itertools.islice((seed for seed in itertools.count() if FAULTS[name].may_show_in(Recipe.of(seed))), 20)
    with FAULTS[name].planted():
        seed = next(seed for seed in seeds if judge(Recipe.of(seed), seed).verdict == "WRONG")
    assert judge(Recipe.of(seed), seed).verdict != "WRONG"


def test_it_shrinks_a_failure_to_its_cause():
    recipe = Recipe(pattern="window", before="mlp", chains=(("linear", "scaled-in-place", "masked-sum"),))
    with FAULTS["write-not-in-the-recipe"].planted():
        small = shrink(recipe, 0)
    assert small.source() == Recipe().source() and "scaled-in-place" in small.chains[0] and len(small.chains[0]) < 3


def test_a_nan_that_leaks_into_flags_is_not_taken_for_a_changed_weight():
    layers = dict(pattern="by-vmap", attention="relative-shift", blocks=2, after="expert-loop")
    assert judge(Recipe(**layers, entry="backend", side="holes"), 49).verdict == "packed"

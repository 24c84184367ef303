import pytest


def slow_except(cases, *quick):
    """For `parametrize`: `make test` runs the `quick` cases, and `make test-slow` the rest."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (case not in quick)) for case in cases]

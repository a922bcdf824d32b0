"""Check each contender's answer, then time it. A wrong answer fails; a missed target is reported."""

import copy

import pytest

_loaded = {}  # one case's data at a time


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")  # statsmodels, on the flights
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")  # raised inside torch.compile
def test_speed(case, contender_name, quick, times, request):
    key = (case.table, case.job.label, case.target)
    if key not in _loaded:
        _loaded.clear()
        _loaded[key] = {entry.name: entry for entry in copy.copy(case.job).contenders()}
    contender = _loaded[key][contender_name]
    if reason := contender.obstacle():
        pytest.skip(f"{contender_name}: {reason}")
    rounds = contender.warm_up(0 if quick else 0.2)
    benchmark = request.getfixturevalue("benchmark")  # only now: it warns if a test ends without using it
    benchmark.group = f"{case.table}: {case.job.label}"
    benchmark.pedantic(contender.call, rounds=rounds)
    times[key].append((contender._replace(run=None, check=None), benchmark.stats["median"]))

import time

import pytest
from preflight._loop.pace import Pace

from preflight._loop.history import History


@pytest.mark.parametrize("length", [{"stated_steps": 1000}, {"stated_epochs": 10, "epoch_steps": 100}])
@pytest.mark.parametrize(
    ("seconds", "steps", "stops"),
    [(90, 100, False), (95, 100, True), (95, 900, False), (95, 1000, False), (95, 1001, True), (120, 900, True)],
)
def test_only_a_run_near_its_end_outlasts_the_budget(length, seconds, steps, stops, monkeypatch):
    started = time.monotonic()
    pace = Pace(History(steps=steps, **length), 100, None)
    pace.start()
    pace.begin_replay()
    monkeypatch.setattr(time, "monotonic", lambda: started + seconds)
    assert pace.is_time_to_stop() == stops

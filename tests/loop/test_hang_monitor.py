import threading
import types

from preflight._loop import hang_monitor
from preflight._loop.replay_policy import RunSpec


def test_a_result_that_is_set_during_a_look_stays(monkeypatch):
    run = types.SimpleNamespace(is_paused=False, result=None, policy=types.SimpleNamespace(spec=RunSpec(60, 150)))
    watching, is_over = hang_monitor._HangMonitor(run, None, 20, 0), threading.Event()
    result = types.SimpleNamespace(is_by_monitor=False)

    def look():
        run.result = result
        is_over.set()

    monkeypatch.setattr(watching, "_result", look)
    watching.watch(is_over)
    assert run.result is result

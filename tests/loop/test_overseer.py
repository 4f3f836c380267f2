import threading
import types

from preflight._loop import overseer


def test_an_ending_that_is_set_during_a_look_stays(monkeypatch):
    run = types.SimpleNamespace(is_paused=False, ending=None, pace=types.SimpleNamespace(seconds=60))
    watching, is_over = overseer._Overseer(run, None, 20, 0), threading.Event()
    ending = types.SimpleNamespace(is_by_overseer=False)

    def look():
        run.ending = ending
        is_over.set()

    monkeypatch.setattr(watching, "_ending", look)
    watching.watch(is_over)
    assert run.ending is ending

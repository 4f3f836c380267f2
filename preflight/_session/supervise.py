"""Start the child, take down what it says, and give a report however it ends. Never imports torch."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Literal

from preflight._core import budget, debug
from preflight._core.deadline import Deadline
from preflight._core.errors import ConfigError
from preflight._core.event_sink import ShowProgress
from preflight._core.failure import Failure, How
from preflight._engine.report_builder import ReportBuilder
from preflight._report.report import Report
from preflight._session.child import RunRequest
from preflight._system.containment import holds
from preflight._system.containment.scratch import scratch_space
from preflight._system.lifeline import describe_exit, signal_group, work_done

_BOOT = (
    "import json, sys; sys.path[:], ends = json.loads(sys.argv.pop());"
    "from preflight._session.child import main; main(*ends)"
)
_CRASH_AFTER_S = 10.0  # compiled code that cannot connect may abort, and does so at once
_LOOK_S = 0.5  # between looks for a hang, each of which walks the machine's processes
_LAST_WORDS_S = 0.05  # they may still be in the pipe when the child has gone
# Readers take the cores while a step runs, and a thread that spins while it waits then slows it twentyfold.
_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE"}
# A training script that the config imports may itself call the hook.
_FORCED = {"PREFLIGHT": "0", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}


@dataclass
class CheckResult:
    report: Report
    interrupt: int | None = None  # the signal's number
    own_failure: str | None = None
    is_shown_elsewhere: bool = False  # by rank 0


def supervise(request: RunRequest, show_progress: ShowProgress | None = None, show_output: bool = False) -> CheckResult:
    report_builder = ReportBuilder(request.config.settings.checks, show_progress)
    is_script = request.config.script is not None
    with (
        _noting_interrupts(lambda: report_builder.settled is not None) as interrupts,
        scratch_space() if is_script else _temporary_folder() as scratch,
        _started(show_output, scratch, is_script) as child,
    ):
        with contextlib.suppress(OSError):  # a child that is already dead is reported below
            child.connection.send(request)
        ending = _listen(child, report_builder, interrupts)
        if report_builder.settled:
            return CheckResult(
                report_builder.report(), None, report_builder.own_failure, is_shown_elsewhere=report_builder.rank > 0
            )
        if interrupts:
            report_builder.cut_short = "interrupted"
        elif ending != "finished":
            _report_loss(child, report_builder, ending, str(request.config.folder), scratch)
    if is_script:
        report_builder.output(child.output.decode(errors="replace"))
    return CheckResult(report_builder.report(), interrupts[0] if interrupts else None, report_builder.own_failure)


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    connection: Connection
    stacks: IO[bytes]
    output: bytes = b""  # the end of what the user's code printed

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="preflight-", ignore_cleanup_errors=True)


@contextlib.contextmanager
def _started(show_output: bool, scratch: str, has_keeper: bool) -> Iterator[_Child]:
    ours, theirs = Pipe()
    their_lifeline, our_lifeline = os.pipe()
    with ours, open(our_lifeline, "wb"), tempfile.TemporaryFile() as stacks:
        ends = [theirs.fileno(), their_lifeline, stacks.fileno()]
        search = [os.path.abspath(folder) for folder in sys.path]
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, json.dumps([search, [*ends, scratch]])],
            stdin=None if has_keeper else subprocess.DEVNULL,
            stdout=2 if show_output else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=ends,
            start_new_session=True,
            env=_DEFAULTS | os.environ | _FORCED | debug.child_environment(),
        )
        theirs.close()
        os.close(their_lifeline)
        child = _Child(process, ours, stacks)
        drain = threading.Thread(target=_keep_tail, args=(child,), daemon=True)
        drain.start()
        try:
            yield child
        finally:
            if has_keeper:  # it ends the script's processes first
                process.terminate()
                child.wait(budget.SHUTDOWN_S)
            process.kill()
            signal_group(process.pid, signal.SIGTERM)
            process.wait()
            drain.join(budget.STACK_DUMP_S)


def _keep_tail(child: _Child) -> None:
    if child.process.stdout:
        with child.process.stdout as output:
            while data := output.readline(2**16) if debug.child_environment() else os.read(output.fileno(), 2**16):
                child.output = (child.output + debug.relay(data))[-2000:]


def _listen(
    child: _Child, report_builder: ReportBuilder, interrupts: list[int]
) -> Literal["finished", "crash", "hang"]:
    give_up_at, next_look = None, Deadline(_LOOK_S)
    while True:
        if interrupts and give_up_at is None and not report_builder.settled:
            give_up_at = time.monotonic() + budget.GRACE_S
            child.process.send_signal(signal.SIGINT)
        if give_up_at and (time.monotonic() > give_up_at or len(interrupts) > 1):
            return "hang"
        try:
            entry = child.connection.recv() if child.connection.poll(budget.POLL_S) else None
        except (EOFError, OSError):
            return "crash"
        if entry is None:
            if next_look.passed:
                if _hangs(child, report_builder):
                    return "hang"
                next_look = Deadline(_LOOK_S)
            if child.process.poll() is not None and not child.connection.poll():
                return "crash"
        elif entry[0] == "finished":
            child.wait(budget.GRACE_S if interrupts else budget.SHUTDOWN_S)
            return "finished"
        elif entry[0] == "refused":
            child.wait(budget.SHUTDOWN_S)
            raise ConfigError(entry[1][0])
        else:
            report_builder.take(entry)


def _hangs(child: _Child, report_builder: ReportBuilder) -> bool:
    """Return whether the user's code that is running has outlasted its limit."""
    activity, timer = report_builder.activity, report_builder.activity_timer
    if activity is None or not activity.limit_s:
        return False
    if activity.may_work_on:
        return timer.stalled_s(work_done(child.process.pid)) > activity.limit_s
    return timer.stalled_s() > activity.limit_s + budget.GRACE_S


def _report_loss(child: _Child, report_builder: ReportBuilder, how: How, folder: str, scratch: str) -> None:
    from preflight._rules.lost_process import never_came_back

    if how == "hang":
        child.process.send_signal(signal.SIGUSR1)
    child.wait(budget.STACK_DUMP_S if how == "hang" else budget.GRACE_S)
    time.sleep(_LAST_WORDS_S)
    child.stacks.seek(0)
    what = "no answer" if how == "hang" else describe_exit(child.process.returncode)
    failure = Failure.dumped(how, what, child.stacks.read().decode(errors="replace"), folder)
    output = child.output.decode(errors="replace").strip()
    if report_builder.activity is None:
        report_builder.failed("\n".join([f"The checking process ended with {what}.", *failure.stack, output]))
    elif held := holds.missed(scratch, since=time.monotonic() - _CRASH_AFTER_S):
        report_builder.cut_short = f"the script's process was lost ({what}) after {held}"
    else:
        report_builder.finding(never_came_back(report_builder.activity, failure, output.rpartition("\n")[2]))
        report_builder.cut_short = f"ended by a {how} while {report_builder.activity.what}"


@contextlib.contextmanager
def _noting_interrupts(is_settled: Callable[[], bool]) -> Iterator[list[int]]:
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            # Once one rank exits with a no-go, torchrun ends the others, which are about to give the same verdict.
            signal.signal(number, signal.SIG_IGN if is_settled() else handler or signal.SIG_DFL)

"""The two clocks of a check: the budget, at which depth stops, and the deadline, which guards the whole.

The core of a check is planned in counts, and only the deadline can cut it short. A read or a step that is about to
start then raises OutOfTime, and the check is inconclusive. Depth is more samples and more steps. It stops by itself
when its share of the budget is spent, and shows as coverage. `--full` lifts both clocks, so depth has counts too.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from preflight._core.deadline import Deadline
from preflight._core.settings import Checks, Settings

OUT_OF_TIME = "the deadline passed"
_BUDGETS_TO_DEADLINE = 2.5  # so a core that takes as long as the depth still ends on a machine of half the speed
_SHORTEST_DEADLINE_S = 20.0  # a small budget asks for less depth, and the core stays as it is


class OutOfTime(BaseException):
    """The deadline has passed. Not an Exception, so that nothing takes it for a failure of the job."""

    def __str__(self) -> str:
        return OUT_OF_TIME


@dataclass(frozen=True)
class Clock:
    """What the running check may spend. A reader gets it with each task."""

    scale: float = 1.0  # of the probes and the counts: more than 1 for a budget above the default, infinite for --full
    depth: Deadline = field(default_factory=Deadline)
    end: Deadline = field(default_factory=Deadline)


_OUTSIDE_A_CHECK = Clock()
_clock = ContextVar("clock", default=_OUTSIDE_A_CHECK)


@dataclass(frozen=True)
class Share:
    """A stage's part of the time that is left for depth."""

    fraction: float
    at_least_s: float = 0.0  # keeps it alive after the core has used the budget up
    at_most_s: float = math.inf

    def of(self, deadline: Deadline) -> Deadline:
        clock = current()
        seconds = max(deadline.left * self.fraction, self.at_least_s)
        return Deadline(min(seconds, self.at_most_s * clock.scale, clock.end.left))


@dataclass(frozen=True)
class Probe:
    """The limit of one small question, in seconds of the default budget. A larger budget raises it in proportion."""

    seconds: float

    def start(self) -> Deadline:
        clock = current()
        return Deadline(min(self.seconds * clock.scale, clock.end.left))


# Each probe makes its first reads in any case, and ends by a count. The limit is for datasets whose reads are slow.

QUICK_PROBE = Probe(0.3)  # for a fault that shows on nearly every read, such as a shared buffer
SHORT_PROBE = Probe(1.0)  # a few more reads, to compare them or to repeat a failure
LONG_PROBE = Probe(4.0)  # where more reads may change a finding, or name its files
CHEAP_SWEEP = Probe(5.0)  # once a fault's samples are all listed, the rest is swept only if it is this quick

# Shares, in the order of the stages.

PLANNING = Share(0.05, 2.0, 3.0)  # drawing a sampler's epochs, which is nearly always quick
COMPARING_RANKS = Share(0.2, 1.0)  # a stream must be read to its end on each rank to be counted
PLAYING_A_RANK = Share(0.25, 1.0)  # of that: the first, the last and two more
SCANNING = Share(0.5, 0.5)  # reads are far cheaper than steps, so half the time covers many more samples
SCANNING_AND_SAVING = Share(0.7)  # where the scan keeps its slow samples, it does the reading for the sweep too
SCANNING_WITHOUT_MODEL = Share(0.8)  # the rest is for collation and the real loader
SCANNING_TRAIN = Share(0.8, 0.5)  # of that; a validation set is about a fifth of the data
SCANNING_OTHER_DATA = Share(0.15, 0.5)  # a script's validation sets and streams, since more loaders may follow
SCANNING_AGAIN = Share(1.0, 2.0)  # with other readers, after the first proved to be at fault
COUNTING_A_STREAM = Share(0.5)  # which leaves as much to scan it again
COMPARING_SAMPLES = Share(0.1, 2.0, 10.0)  # those of two workers or of two splits, or odd ones with a second read
TRYING_SUSPECTS = Share(0.5, 2.0)  # more unusual samples, and more that are like a culprit
COLLATING = Share(0.3, 2.0)  # a pass over all samples, for their bounds, tokens or classes
SWEEPING_VAL = Share(0.3)  # it is smaller, and what it does not use goes to training
TIMING_A_LOADER = Share(0.25, 2.0)  # it is not started unless a few of its batches fit in this

# Shares of `bench`, which has no --full.

BENCH_SCANNING = Share(0.01)  # only to have some of a stream's samples at hand
BENCH_SAMPLES = Share(0.03, at_most_s=1.5)  # each read by itself, to name the slowest
BENCH_LOADER = Share(0.4, at_most_s=8.0)  # a longer timing is no steadier
BENCH_LOADER_BEFORE_TUNING = Share(0.12, at_most_s=8.0)  # the search needs the rest
BENCH_PARTS = Share(0.03, at_most_s=1.0)  # reading and collating, for their medians
BENCH_STEP = Share(0.1, at_most_s=5.0)  # the hand-over, the copy to the device and the step

# Durations, in seconds. They bound a timing, a race or a wait, which have no end of their own, so --full keeps them.

LOADER_RESERVE_S = 2.0  # kept back from the steps for each split's real loader to start and be timed
LOADER_TIMING_S = 0.6  # enough for a rate that tells whether the step waits for its data
PARTS_TIMING_S = 0.1  # reading and collating, for the same
LOADER_ATTEMPT_S = 3.0  # each run that tries to repeat the real loader's failure
CONTROL_RACE_S, RACE_S = 0.2, 1.5  # readers with offsets of their own, and readers that share one
LONGEST_COUNT_S = 3600.0  # a rank's stream that has not ended by then is taken to be endless
DEVICE_PROBE_S = 3.0  # a read that touches CUDA in a fork fails at once, or hangs
SLOW_READ_S = 0.01  # the scan keeps a sample that took longer, so that batches can be formed without reading
TIMING_READERS_S = 0.3  # each reader's reads, for the rate of one number of readers
BACK_OFF_S = 1.0  # the storage's rest after it may have refused a read; its limits are mostly by the second
LONE_STREAM_S = 3.0  # a stream that waits, and has not ended by then, is read as all of its workers at once
TASK_S = 0.5  # what a scan's task is sized for: long enough to pay for its message, short enough to stop on time
TASK_S_PER_READER = 0.015  # among many readers it is longer, or their messages would take most of a core
LONGEST_TASK_S = 1.0  # after which it hands back what it has
SCREENING_TASK_S = 0.1  # shorter, because a failing batch is looked into at once
HANDOVER_TIMING_S = 0.5  # five hand-overs of a batch, unless they are slow
TUNING_TRIAL_S = (0.3, 3.0)  # a shorter trial is all noise, and a longer one tells no more
FIRST_STALL_S = 3.0  # a first read that takes this long may be waiting for a thread that a fork does not have
LEAST_STALL_S = 1.0  # a later read is not given a spare reader sooner
READER_START_S = 120.0  # a spawned reader imports torch and the user's modules, perhaps over a network
FIRST_READ_EXTRA_S = 20.0  # beyond hang_s, for the files that a first read opens and the tables that it loads
SPAWNING_S = 30.0  # the same for the real loader's spawned workers
IMPORT_WAIT_S = 120.0  # an import that shows no work gets at least this, since it may come over a network
SCRIPT_BUILD_S = 120.0  # a script that has taken no batch after this long, or twice its budget, is given up
RANK_ARRIVAL_S = 300.0  # ranks on a cold node may import and build for minutes longer than the others
RANK_BEAT_S, RANK_SILENCE_S = 0.5, 15.0  # a rank that has missed thirty signs of life is lost
GRACE_S = 3.0  # for a process to end a hang by its own alarm, or to report after an interrupt
SHUTDOWN_S = 30.0  # for the child's exit handlers, which flush the user's files
FORK_IDLE_S = 3.0  # a first step that has used no processor for this long may wait for a thread that was not forked
CLEAN_UP_S = 1.0  # for an interrupted read's `finally` blocks, which close or remove what it was writing
STACK_DUMP_S = 0.5  # for a process that hangs to write its stack
EXIT_S = 5.0  # for a process that has died, or been killed, to be gone
POLL_S = 0.1  # how often a process that is waited for is looked at
SHOW_READ_S = (5.0, 10.0)  # a read, and the first, of the typical samples that `show` can do without


def seconds_of(settings: Settings) -> tuple[float, float]:
    """Return the budget and the deadline. Depth leaves at least half of a short deadline to the core."""
    checks = settings.checks
    if settings.full:
        return math.inf, checks.deadline_s or math.inf
    deadline_s = checks.deadline_s or max(_BUDGETS_TO_DEADLINE * checks.budget_s, _SHORTEST_DEADLINE_S)
    return min(checks.budget_s, deadline_s / 2), deadline_s


def scale_of(settings: Settings) -> float:
    return start_clock(*seconds_of(settings)).scale


def start_clock(budget_s: float, deadline_s: float) -> Clock:
    return Clock(max(1.0, budget_s / Checks.budget_s), Deadline(budget_s), Deadline(deadline_s))


def require_time() -> None:
    """Raise OutOfTime if the deadline has passed. Called before a read or a step starts."""
    if current().end.passed:
        raise OutOfTime


def lift_end() -> None:
    """Let the enclosing `stage` finish, because it has seen a failure, which must not be lost or left unexplained."""
    _clock.set(replace(current(), end=Deadline()))


@contextlib.contextmanager
def stage(end: Deadline | None = None) -> Iterator[None]:
    """Enclose work after which the present end holds again. It has that same end, unless another is given."""
    with running(replace(current(), end=end or current().end)):
        yield


def overtime() -> contextlib.AbstractContextManager[None]:
    """Enclose work that has no end: it must be done, or it stops by itself."""
    return stage(Deadline())


def current() -> Clock:
    return _clock.get()


@contextlib.contextmanager
def running(clock: Clock) -> Iterator[None]:
    token = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(token)

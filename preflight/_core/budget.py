"""The time budget, in one table: each stage's share, each probe's limit, and the durations that are no part of it.

`--full` lifts every Share and every Probe, so the work under one must be bounded by a count as well.
A stage stops by itself when its share is spent. Behind that stands the end of the check, after which a read or a step
that is about to start raises OutOfTime, and the engine lists what was left out.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from preflight._core.deadline import Deadline
from preflight._core.settings import Checks, Settings

OUT_OF_TIME = "the time budget ran out"


class OutOfTime(BaseException):
    """The check has reached its end. Not an Exception, so that nothing takes it for a failure of the job."""

    def __str__(self) -> str:
        return OUT_OF_TIME


@dataclass(frozen=True)
class Allowance:
    """What the running check may spend. A reader gets it with each task."""

    scale: float = 1.0  # of the table's seconds: more than 1 for a budget above the default, infinite for --full
    end: Deadline = field(default_factory=Deadline)  # no limit outlasts it


_OUTSIDE_A_CHECK = Allowance()
_allowance = ContextVar("allowance", default=_OUTSIDE_A_CHECK)


@dataclass(frozen=True)
class Share:
    """A stage's part of the time that is left."""

    fraction: float
    at_least_s: float = 0.0  # keeps it alive after an earlier stage has overrun, but not past the end of the check
    at_most_s: float = math.inf

    def of(self, deadline: Deadline) -> Deadline:
        allowance = current()
        seconds = max(deadline.left * self.fraction, self.at_least_s)
        return Deadline(min(seconds, self.at_most_s * allowance.scale, allowance.end.left))


@dataclass(frozen=True)
class Probe:
    """The limit of one small question, in seconds of the default budget. A larger budget raises it in proportion."""

    seconds: float

    def start(self) -> Deadline:
        allowance = current()
        return Deadline(min(self.seconds * allowance.scale, allowance.end.left))


# Shares, in the order of the stages.

PLANNING = Share(0.05, 0.5, 3.0)  # drawing a sampler's epochs, which is nearly always quick
COMPARING_RANKS = Share(0.2, 1.0)  # a stream must be read to its end on each rank to be counted
PLAYING_A_RANK = Share(0.25, 1.0)  # of that: the first, the last and two more
SCANNING = Share(0.5)  # reads are far cheaper than steps, so half the time covers many more samples
SCANNING_AND_SAVING = Share(0.7)  # where the scan keeps its slow samples, it does the reading for the sweep too
SCANNING_WITHOUT_MODEL = Share(0.8)  # the rest is for collation and the real loader
SCANNING_TRAIN = Share(0.8, 0.5)  # of that; a validation set is about a fifth of the data
SCANNING_LAST_SPLIT = Share(1.0, 0.5)
SCANNING_AGAIN = Share(1.0, 2.0)  # with other readers, after the first proved to be at fault
COUNTING_A_STREAM = Share(0.5)  # which leaves as much to scan it again
PROBING_WORKERS = Share(0.4, 2.0)  # where its many small probes are ended, lest slow reads leave no time for steps
DIVIDING_A_STREAM = Share(0.1, 1.0, 2.0)  # workers that repeat each other show it in their first samples
COLLATING = Share(0.3, 2.0)  # the unusual samples, and the search for a culprit among them
CONFIRMING_RANGES = Share(0.1, 1.0)  # a few odd samples are read again
COMPARING_SPLITS = Share(0.1, 1.0, 10.0)  # the digests are at hand; only their files are looked up
STEPPING = Share(0.8)  # and more, where the real loaders need less than the rest (LOADER_RESERVE_S)
TRYING_SUSPECTS = Share(0.5, 2.0)  # they find more in a step than the sweep does
TRYING_LAST_SUSPECTS = Share(0.7, 2.0)  # of the last split, after which only the sweep is left
TRIAL_STEP = Share(1 / 30, 0.5)  # of the whole budget; a step that would take longer runs on a narrower batch
SCREENING_BOUNDS = Share(0.5, 1.0)  # of that, for collating the samples that may break a bound
PROBING_THE_MODEL = Share(1.0, 2.0)  # a few forward passes on a batch that is known to pass
READING_TARGETS = Share(0.3, 2.0)  # a watched step, and one pass of collation, which is far cheaper than the sweep
WATCHING_STEPS = Share(0.2)  # of that, for further steps in search of one that has padding
COUNTING_TOKENS = Share(0.7, 1.0)  # of that, where the classes are still to be counted
SCREENING_WITHOUT_MODEL = Share(0.6, 1.0)  # collating every sample takes the place of the sweep
SWEEPING_VAL = Share(0.3)  # it is smaller, and what it does not use goes to training
TIMING_A_LOADER = Share(0.5, 2.0)  # it is not started unless a few of its batches fit in this

# Shares of a script's run. The first four are points in the whole budget, and the next three are sums spent in replay.
REAL_STEPS = Share(0.45)  # if the job is not over by then, replay needs the rest
WHOLE_EPOCHS = Share(0.75)  # from here on epochs are shortened, and sooner where many are left
RUNNING_A_SCRIPT = Share(0.92)  # the rest is for trying the edge cases in its loop
SHORTENING_VALIDATION = Share(0.1)  # what is left of the run when validation is shortened too
NOVELTIES = Share(0.3)  # real steps on new shapes, and each epoch's one real batch
READING_VALIDATION = Share(0.1)  # the batches of one validation, which are kept for the others
READING_A_STREAM = Share(0.1)  # to its end, without which a replayed epoch has no length
LATE_NOVELTIES = Share(0.5)  # at most, of what is left of the run when replay begins, as after a slow scan
SCANNING_FOR_A_SCRIPT = Share(0.4, 0.5)  # of what is left, for the training data
SAVING_FOR_A_SCRIPT = Share(0.55)  # the same, where the scan keeps its slow samples for the loop
SCANNING_OTHER_DATA = Share(0.15, 0.5)  # for validation, and for a stream, which may have no end
CHECKING_FOR_A_SCRIPT = Share(0.25, 2.0)  # the workers and the collation of each loader
TIMING_FOR_A_SCRIPT = Share(0.2, 2.0)  # a copy of each loader; the script's own run needs the rest
PROBING_A_SCRIPT = Share(0.15, 3.0)  # of the budget, for a dozen calls of its model on two rows

AFTER_A_SCRIPT = Share(1.0, 12.0)  # for the trials, however long the run has taken
SWEEPING_SAVED = Share(1.0, 5.0)  # of what the run has left, for the slow samples that the scan has kept
LOOKING_FOR_DIVERGENCE = Share(0.9)  # of what the run and the trials have left
COLLATING_AFTER_A_SCRIPT = Share(0.1)  # of the budget, to count its tokens and its classes
EACH_RUN_OF_A_PREEMPTION = Share(1 / 3, 10.0)  # of the budget, and on top of it: the cut run, and the resumed one
FINISHING_A_SCRIPT = Share(0.25)  # of the budget, and on top of it, for a replayed run that is nearly at its end
OVERTIME_OF_A_SCRIPT = Share(0.5)  # of the budget, for a call or a save that is under way when it ends

# Shares of `bench`, which has no --full.

BENCH_SCANNING = Share(0.01)  # only to have some of a stream's samples at hand
BENCH_SAMPLES = Share(0.03, at_most_s=1.5)  # each read by itself, to name the slowest
BENCH_LOADER = Share(0.4, at_most_s=8.0)  # a longer timing is no steadier
BENCH_LOADER_BEFORE_TUNING = Share(0.12, at_most_s=8.0)  # the search needs the rest
BENCH_PARTS = Share(0.03, at_most_s=1.0)  # reading and collating, for their medians
BENCH_STEP = Share(0.1, at_most_s=5.0)  # the hand-over, the copy to the device and the step

# Probes. Each usually ends by its count long before; the limit is for datasets whose reads are slow.

SURVEYING_AGAIN = Probe(1.0)  # a sampler's epochs, in this process or as another rank
REREADING = Probe(1.0)  # a few samples, read again to be compared
RETRYING = Probe(5.0)  # failed reads, for a hiccup of the storage: it decides between an error and a warning
REPEATING_A_FAILURE = Probe(1.0)  # sixteen reads at most, in another process
READING_ALONE = Probe(3.0)  # enough reads by one reader that several should have failed
NAMING_FILES = Probe(1.0)  # a convenience: past it, files are guessed from the dataset's lists
FINDING_A_LINE = Probe(3.0)  # some hundred megabytes of JSON lines; also a convenience
STREAM_OPENING = Probe(1.0)  # the first samples of a stream, to compare workers or to see a reused buffer
READING_TWICE = Probe(0.5)  # a dataset that changes what it stores does so on nearly every read
HOLDING_A_SAMPLE = Probe(0.3)  # one sample, while the rest of its batch is read
HOLDING_BATCHES = Probe(0.2)  # batch after batch; the first nearly always tells
DRAWING_BATCHES = Probe(1.0)  # a few batches' indices, from a sampler that reaches few samples
TRACING_GENERATORS = Probe(0.3)  # a generator that repeats itself does so from the first reads
FETCHING_LONGEST = Probe(2.0)  # a stream's longest samples, for the memory that they take
CHEAP_SWEEP = Probe(5.0)  # once a fault's samples are all listed, the rest is swept only if it is this quick
COMPARING_ITEMS = Probe(1.0)  # the items of long lists, which only sharpens a message
FORECASTING_RATES = Probe(2.0)  # some hundred thousand steps of a scheduler
COUNTING_ROWS = Probe(2.0)  # some thousands of rows of tokens, even where the watched step has overrun
SPOT_CHECKS = Probe(1.0)  # trials of the samples that share a culprit's trait, beyond the first two dozen

# Durations, in seconds. They bound a timing, a race or a wait, which have no end of their own, so --full keeps them.

SHORTEST_CHECK_S = 5.0  # a smaller budget is shared out as it is, but the probes may go on until then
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


@contextlib.contextmanager
def running(settings: Settings) -> Iterator[Deadline]:
    """Start a check's clock, and give the deadline that its stages share."""
    seconds = math.inf if settings.full else settings.checks.budget_s
    with resuming(settings, Deadline(seconds)):
        yield Deadline(seconds)


def resuming(settings: Settings, deadline: Deadline) -> contextlib.AbstractContextManager[None]:
    """Enclose a part of a check whose clock is running already."""
    scale = math.inf if settings.full else max(1.0, settings.checks.budget_s / Checks.budget_s)
    return allowing(Allowance(scale, Deadline(max(deadline.left, SHORTEST_CHECK_S))))


def require_time() -> None:
    """Raise OutOfTime if the check has ended. Called before a read or a step starts."""
    if current().end.passed:
        raise OutOfTime


def lift_end() -> None:
    """Let the enclosing `stage` finish, because it has seen a failure, which must not be lost or left unexplained."""
    _allowance.set(replace(current(), end=Deadline()))


@contextlib.contextmanager
def stage(end: Deadline | None = None) -> Iterator[None]:
    """Enclose work after which the present end holds again. It has that same end, unless another is given."""
    with allowing(replace(current(), end=end or current().end)):
        yield


def overtime() -> contextlib.AbstractContextManager[None]:
    """Enclose work that has no end: it must be done, or it stops by itself."""
    return stage(Deadline())


def current() -> Allowance:
    return _allowance.get()


@contextlib.contextmanager
def allowing(allowance: Allowance) -> Iterator[None]:
    token = _allowance.set(allowance)
    try:
        yield
    finally:
        _allowance.reset(token)

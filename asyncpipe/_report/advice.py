"""Says what bounds the bottleneck and which change would help most. The model predicts what that change would gain."""

import math
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import KEYS, SERVER
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._report.bottleneck import Bottleneck, Cause, PassProfile
from asyncpipe._tuner.description import Range
from asyncpipe._tuner.modelling import PipelineModel
from asyncpipe._tuner.planner import MARGIN
from asyncpipe._util.units import show_bytes, show_number, show_seconds

_ARGUMENTS = {PARALLELISM: "num_parallel_calls", INPUTS_AHEAD: "prefetch_input_elements"}
_MOST_FACTOR = 8  # Advice multiplies a setting by at most this, since measurements say little about values further off.
_WORTHWHILE_GAIN = 1.05
_SHUFFLES = "shuffle", "block_shuffle"  # They call no function that could move to a map.
_NEGLIGIBLE_WAIT = 0.05  # A consumer that waits for a smaller share of the time has nothing to gain.
_COMPUTING_SHARE = 0.5  # A stage computes, and does not mostly wait, if it uses a core for this share of its time.
_TOO_SHORT_TO_SEND = 20e-6  # Seconds of one call.
_MOST_LOST_TO_GIL = 1.2  # A pass that is slower still than its model has other reasons, such as a slow start.
_LIMITED_SHARE = 0.5  # Limits bind if calls wait for them for this share of the time.
_ADVISED_PREFETCH = Range(2, 1, 1024)

# Whether something outside the pipeline blocks its loop. The shares are of the pass's time.
_BLOCKED_WAITING_SHARE = 0.1  # The consumer waits for at least this,
_OWN_BLOCKING_SHARE = 0.2  # and the pipeline's own stages keep the loop or the GIL for at most this.
_BLOCKING_CONSUMER_SHARE = 0.2  # A consumer is to blame if it works for more than this,
_BLOCKING_CONSUMER_LAG = 0.002  # and timers are late by so many seconds,
_BLOCKING_STEP_SHARE = 0.1  # and by this share of its time for one element.
_BLOCKING_TASK_LAG = 0.02  # Another task is to blame if timers are late by so many seconds.


def argument_name(group: StageGroup, limit_name: str) -> str:
    """The argument by which a user sets one of the group's limits."""
    if limit_name == BUFFER_SIZE and group.parallel_inputs:
        return "buffer_output_elements"
    return _ARGUMENTS.get(limit_name, limit_name)


class Diagnosis(NamedTuple):
    """An immutable account of a bottleneck. `Report` documents `bound` and `gain`."""

    group: StageGroup  # The one to blame, which may be the consumer's.
    bound: str
    finding: str  # A whole sentence.
    remedy: str = ""  # A sentence without its full stop.
    gain: float | None = None

    def sentences(self) -> list[str]:
        if self.gain is None:
            return [self.finding, f"{self.remedy}."] if self.remedy else [self.finding]
        if self.gain < _WORTHWHILE_GAIN:
            return [self.finding, f"{self.remedy}; by itself that gains little, since other parts are nearly as slow."]
        return [self.finding, f"{self.remedy}: about {self.gain:.1f} times as fast."]


class Adviser:
    """Diagnoses one bottleneck, with a method for each sort of stage. It changes nothing, and works on any thread."""

    def __init__(self, profile: PassProfile, bottleneck: Bottleneck) -> None:
        self._profile = profile
        self._description = profile.description
        self._group = bottleneck.group
        self._cause = bottleneck.cause
        self._facts = profile.description.stages[bottleneck.group]
        self._name = bottleneck.group.name

    def diagnose(self) -> Diagnosis:
        profile = self._profile
        if not profile.seconds:
            return Diagnosis(profile.consumer, "consumer", "Nothing has been read yet, so there is nothing to measure.")
        if diagnosis := self._binding_limit() or self._blocked_loop():
            return diagnosis
        if self._group is profile.consumer:
            return self._slow_consumer()
        match self._cause:
            case Cause.GIL:
                return self._busy_gil()
            case Cause.CORES:
                return self._busy_cores()
            case Cause.MEMORY:
                return self._small_ram_budget()
            case Cause.ROOM:
                return self._small_buffer()
            case Cause.OPENING:
                return self._too_few_readers(self._group) or self._slow_openings()
        if PARALLELISM in self._facts.limits and not self._facts.cycle_length:
            return self._parallel_map()
        return self._serial_stage()

    def _diagnosis(self, bound: str, finding: str, remedy: str = "", gain: float | None = None) -> Diagnosis:
        return Diagnosis(self._group, bound, finding, remedy, gain)

    def _gain_with(self, name: str, value: int, group: StageGroup | None = None) -> float:
        """The gain if a limit of the bottleneck, or of `group`, were fixed at `value`."""
        return self._profile.gain(self._description.with_limits(group or self._group, {name: Range.fixed(value)}))

    def _binding_limit(self) -> Diagnosis | None:
        """Whether a map's calls mostly wait for its limits or its server, of which the model knows nothing."""
        profile = self._profile
        waits = {group: dict(group.metrics.limit_waits) for group in profile.groups}
        group = max(waits, key=lambda group: sum(waits[group].values()))
        if profile.share(sum(waits[group].values())) < _LIMITED_SHARE:
            return None
        limit = max(waits[group], key=waits[group].__getitem__)
        share = min(1.0, profile.share(waits[group][limit]))
        if throttle := next((each for each in group.walk() if each.info.limits_rate and each.name == limit), None):
            finding = f"{throttle.name} holds the calls of {group.name} back {share:.0%} of the time."
            return Diagnosis(throttle, "fixed setting", finding, "Raise its rate")
        if limit != SERVER:
            finding = f"{group.name} waits for {limit}, {share:.0%} of the time."
            higher = "per_key, or more different keys close together," if limit == KEYS else "limit, or cheaper calls,"
            return Diagnosis(group, "fixed setting", finding, f"Only a higher {higher} would help")
        rate = group.metrics.learnt_rate
        asked = "asks for pauses" if rate is None else f"refuses more than about {show_number(rate)} calls a second"
        finding = f"{group.name} waits for its server's rate limit {share:.0%} of the time: the server {asked}."
        return Diagnosis(group, "waiting", finding, "If you know the quota, pass it as a RateLimit in limits=")

    # The consumer and the loop.

    def _blocked_loop(self) -> Diagnosis | None:
        """Whether code outside the pipeline blocks the loop on which its coroutines wait."""
        profile = self._profile
        pipeline = profile.pipeline
        groups = [group for group in profile.groups if group in self._description.stages]
        if profile.has_own_loop or not any(group.metrics.executor == "coroutine" for group in groups):
            return None
        inline = profile.share(sum(group.metrics.self_time for group in groups if group.metrics.executor == "inline"))
        with_gil = sum(map(pipeline.time_with_gil, groups)) / profile.measured_time
        if profile.waiting < _BLOCKED_WAITING_SHARE or max(inline, with_gil) > _OWN_BLOCKING_SHARE:
            return None
        remedy = "Pass background=True to with_options, so that the pipeline has a loop of its own"
        lag = profile.totals.counters.loop_lag
        working = 1 - profile.waiting
        least_lag = max(_BLOCKING_CONSUMER_LAG, _BLOCKING_STEP_SHARE * working * profile.measured_time)
        if working > _BLOCKING_CONSUMER_SHARE and lag > least_lag:
            finding = "The consumer blocks the event loop, so the pipeline stands still while it works."
            return Diagnosis(profile.consumer, "blocked loop", finding, remedy, 1 / max(working, profile.waiting))
        if lag > _BLOCKING_TASK_LAG and self._group is not profile.consumer:
            finding = f"Some other task blocks the event loop: its timers are {show_seconds(lag)} late."
            return self._diagnosis("blocked loop", finding, remedy)
        return None

    def _slow_consumer(self) -> Diagnosis:
        profile = self._profile
        finding = f"The consumer is the bottleneck: it waits for data {profile.waiting:.0%} of the time."
        if profile.waiting < _NEGLIGIBLE_WAIT or all(map(self._ends_with_buffer, self._facts.inputs)):
            return Diagnosis(profile.consumer, "consumer", finding, "A faster pipeline would gain little")
        remedy = "End the pipeline with prefetch(), so that it works while the consumer does"
        return Diagnosis(
            profile.consumer, "consumer", finding, remedy, profile.gain(self._description.prefetched(_ADVISED_PREFETCH))
        )

    def _ends_with_buffer(self, group: StageGroup) -> bool:
        """Whether it works ahead, or only hands on what such a stage has ready, as `take` and `progress` do."""
        stages = self._description.stages
        while not (facts := stages[group]).limits:
            if len(facts.inputs) != 1 or facts.inner or self._profile.share(group.metrics.self_time) > _NEGLIGIBLE_WAIT:
                return False
            group = facts.inputs[0]
            if stages[group].elements >= 2 * facts.elements:  # It gathers more than a buffer before it may hold.
                return False
        return True

    # The GIL and the cores.

    def _busy_gil(self) -> Diagnosis:
        name = self._name
        if self._group.metrics.executor == "thread" and self._group.info.maps:
            if self._facts.cost.gil < self._facts.cost.hand_over:
                finding = f"{name} keeps the GIL busy with handing its calls to threads and back."
                return self._diagnosis("gil", finding, "Do more in each call")
            return self._move_to_processes(f"{name} holds the GIL: however many threads it has, they use one core.")
        finding = f"{name} keeps the event loop busy, which has one core and holds the GIL."
        if not self._group.info.maps:
            return self._diagnosis("gil", finding, self._restructuring('executor="process"'))
        if self._facts.cost.gil < self._facts.cost.hand_over:
            return self._diagnosis("gil", finding, "Do more in each call")
        return self._move_to_processes(finding)

    def _move_to_processes(self, finding: str) -> Diagnosis:
        profile = self._profile
        name = self._name
        placement = self._group.settings.placement
        calls = self._group.settings.limits.get(PARALLELISM)
        gain = None
        if not profile.budgets.has_second_core:
            remedy = f"There is no second core to use, so only a cheaper {name} would help"
        elif self._facts.cost.cpu * self._facts.call_size < _TOO_SHORT_TO_SEND:
            remedy = f"Its calls are too short to send away; call {name} on whole batches"
        elif placement is not None and placement.reason:
            remedy = f"It stays where it is, since {placement.reason}"
        elif self._group.metrics.executor == "coroutine":
            remedy = f'Move what {name} computes to a map with executor="process"'
        else:
            remedy = f'Give {name} executor="process"'
            if calls is not None and not calls.tunable:
                remedy += " and num_parallel_calls=AUTOTUNE"
            # The model leaves out what is lost in taking turns with the GIL, and that is won back too.
            lost = min(max(profile.measured_time / profile.tuned_time, 1.0), _MOST_LOST_TO_GIL)
            gain = lost * profile.gain(self._description.in_processes(self._group))
        return self._diagnosis("gil", finding, remedy, gain)

    def _busy_cores(self) -> Diagnosis:
        budgets = self._profile.budgets
        name = self._name
        if self._profile.pipeline.cpu_budget == budgets.machine_cores:
            finding = f"{name} is computing, and all {budgets.machine_cores:g} cores are in use."
            return self._diagnosis("cores", finding, f"Only more cores or a cheaper {name} would help, or a cache")
        finding = f"{name} is computing, and cpu_budget={budgets.cores:g} is used up."
        if self._profile.options.cpu_budget is None:
            finding += " That is this process's part of the cores, which the ranks on the host share."
        remedy = f"Raise cpu_budget to {budgets.machine_cores:g}"
        if self._group.metrics.executor == "thread":
            remedy += ', with executor="process" if it holds the GIL'
        # Calls come in whole numbers, so the pass may now be faster or slower than the budget says.
        raised = PipelineModel(self._description, budgets._replace(cores=budgets.machine_cores))
        return self._diagnosis("budget", finding, remedy, max(1.0, raised.time() / raised.best_time()))

    # A stage that works only while it is read.

    def _serial_stage(self) -> Diagnosis:
        profile = self._profile
        group = self._group
        name = self._name
        cost = self._facts.cost
        opener = profile.opener_of(group)
        if opener is not None and (diagnosis := self._too_few_readers(opener)):
            return diagnosis
        takes = f"{name} takes {min(1.0, profile.share(profile.totals.stages[group].own_time)):.0%} of the time"
        if group.info.limits_rate:
            return self._diagnosis("fixed setting", f"{takes}, holding elements back.", "Raise its rate")
        if cost.gil > _COMPUTING_SHARE * cost.time:
            finding = f"{takes}, computing on the event loop, which has one core and holds the GIL."
            if group.info.maps:
                return self._move_to_processes(finding)
            return self._diagnosis("gil", finding, self._restructuring('executor="process"'))

        more_calls = f"Give {name} num_parallel_calls={_MOST_FACTOR}, or AUTOTUNE"
        if group.info.maps and group.metrics.executor == "inline" and not group.metrics.is_remote:
            finding = f"{takes} in calls that block the event loop."
            in_threads = self._description.unblocked().with_limits(group, {PARALLELISM: Range.fixed(_MOST_FACTOR)})
            gain = profile.gain(in_threads)
            return self._diagnosis("blocked loop", finding, f"{more_calls}, which moves it to threads", gain)
        if opener is not None and (diagnosis := self._slow_inner_datasets(opener)):
            return diagnosis
        finding = f"{takes}, waiting for one element after another."
        if group.info.opens_datasets:
            remedy = f"Use interleave with num_parallel_calls=AUTOTUNE for {name}, which opens inputs ahead"
            return self._diagnosis("waiting", finding, remedy)
        if group.info.maps:
            return self._diagnosis("waiting", finding, more_calls, self._gain_with(PARALLELISM, _MOST_FACTOR))
        return self._diagnosis("waiting", finding, self._restructuring("num_parallel_calls=AUTOTUNE"))

    def _restructuring(self, argument: str) -> str:
        """The remedy for a stage that cannot take `argument` itself."""
        if self._group.info.stores_elements:
            return f"Put a batch before {self._name}, so that it stores fewer and larger elements"
        if self._group.info.kind in _SHUFFLES:
            return f"Give {self._name} fewer and larger elements, or keep its rows in columns up to a batch"
        if self._group.children:
            return f"Do the slow part of {self._name} in a map with {argument}"
        return f"Read several sources at once, by interleave with {argument}"

    # An interleave.

    def _too_few_readers(self, interleave: StageGroup) -> Diagnosis | None:
        facts = self._description.stages[interleave]
        cycle_length = facts.cycle_length
        if not cycle_length or (readers := facts.limits[PARALLELISM].maximum) >= cycle_length:
            return None
        finding = f"{interleave.name} reads only {readers} of its {cycle_length} inputs at once."
        remedy = f"Raise its num_parallel_calls to {cycle_length}"
        gain = self._gain_with(PARALLELISM, cycle_length, interleave)
        return Diagnosis(interleave, "fixed setting", finding, remedy, gain)

    def _slow_inner_datasets(self, opener: StageGroup) -> Diagnosis | None:
        """It is None if the opener reads all the inputs that it has at once."""
        finding = f"{opener.name} spends its time waiting for {self._name} in its inner datasets."
        facts = self._description.stages[opener]
        if not facts.cycle_length:
            remedy = f"Read several at once: use interleave with num_parallel_calls=AUTOTUNE for {opener.name}"
            return self._diagnosis("waiting", finding, remedy)
        if facts.inputs_so_far <= facts.cycle_length:
            return None
        longer = 2 * facts.cycle_length
        remedy = f"Raise the cycle_length of {opener.name} to {longer}, which changes the order"
        changed = self._description.changed(opener, facts._replace(cycle_length=longer, inputs_so_far=longer))
        gain = self._profile.gain(changed.with_limits(opener, {PARALLELISM: Range.fixed(longer)}))
        return self._diagnosis("waiting", finding, remedy, gain)

    def _slow_openings(self) -> Diagnosis:
        opening = self._profile.utilization(self._group, "opening")
        finding = f"{self._name} waits for its inputs to open {opening.share(opening.starved):.0%} of the time."
        ahead = self._facts.limits[INPUTS_AHEAD]
        if ahead.minimum < ahead.maximum:
            return self._diagnosis("waiting", finding, "Fewer and larger inputs would help")
        # This doubles the inputs that are opened at once, which are those of the cycle and those ahead.
        wanted = self._facts.cycle_length + 2 * ahead.value
        remedy = f"Set its prefetch_input_elements to {wanted}, or AUTOTUNE"
        return self._diagnosis("fixed setting", finding, remedy, self._gain_with(INPUTS_AHEAD, wanted))

    # A map or a buffer that works ahead.

    def _small_buffer(self) -> Diagnosis:
        profile = self._profile
        size = self._group.settings.limits[BUFFER_SIZE].value
        name = argument_name(self._group, BUFFER_SIZE)
        finding = f"{self._name} stands idle whenever its {name} of {size} is used up, and then its reader must wait."
        gain = profile.measured_time / profile.tuned_time
        return self._diagnosis("fixed setting", finding, f"Leave its {name} to AUTOTUNE", gain)

    def _small_ram_budget(self) -> Diagnosis:
        profile = self._profile
        budget = profile.options.ram_budget
        limit = "the free memory" if budget is None else f"ram_budget={budget} ({show_bytes(budget)})"
        finding = f"{self._name} could read further ahead, but {limit} has no room for more of its elements."
        return self._diagnosis("budget", finding, "Double ram_budget", profile.gain(budgets=profile.more_memory))

    def _tuned_map(self, limit: Limit) -> Diagnosis:
        """The tuner has given it as many calls as help, though neither the cores nor the GIL seem used up."""
        profile = self._profile
        group = self._group
        name = self._name
        if profile.tuned.reason == "ram_budget":
            return self._small_ram_budget()
        if profile.share(group.metrics.cpu_time) > _COMPUTING_SHARE:
            if group.metrics.executor == "thread":
                return self._move_to_processes(
                    f"{name} is computing, and more threads do not help: it may hold the GIL."
                )
            if group.metrics.executor not in ("coroutine", "process"):
                remedy = "Give the executor more workers, or use processes if the calls hold the GIL"
                return self._diagnosis("fixed setting", f"{name} is computing in its {group.metrics.executor}.", remedy)
        opener = profile.opener_of(group)
        has_no_knee = min(limit.knowledge.knee, limit.knowledge.ceiling) == math.inf
        if opener is not None and has_no_knee and (diagnosis := self._slow_inner_datasets(opener)):
            return diagnosis
        finding = f"{name} is waiting, with {limit.value} calls at once: {limit.reason or 'still being tuned'}."
        if not limit.reason:
            return self._diagnosis("waiting", finding, "Ask again later, or give a pass this short a number of calls")
        return self._diagnosis("waiting", finding, "Only quicker answers from what it waits for would help")

    def _parallel_map(self) -> Diagnosis:
        profile = self._profile
        group = self._group
        name = self._name
        cost = self._facts.cost
        limit = group.settings.limits[PARALLELISM]
        if limit.tunable and profile.options.autotune:
            return self._tuned_map(limit)

        most = _MOST_FACTOR * limit.value
        wanted = max(limit.value + 1, min(most, math.ceil(MARGIN * self._gain_with(PARALLELISM, most) * limit.value)))
        calls = "calls" if limit.value > 1 else "call"
        finding = f"{name} makes only {limit.value} {calls} at once, and all are in use."
        remedy = f"Raise its num_parallel_calls to {wanted}, or leave it to the tuner with AUTOTUNE"
        if group.metrics.executor == "thread" and cost.cpu > _COMPUTING_SHARE * cost.time:
            remedy += ', with executor="process" if it holds the GIL'
        return self._diagnosis("fixed setting", finding, remedy, self._gain_with(PARALLELISM, wanted))

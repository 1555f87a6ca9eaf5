"""The judge that picks launches from the records, and notes what the records still lack."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.codegen.space import VECTOR_BYTES, is_constant
from gq.backends.cuda.tuning.records import Entry, Records, family
from gq.errors import DeviceError
from gq.runtime.program import Step

_SHORTLIST = 16
_MOST_OF_A_FAMILY = 10  # the model ranks better within a family than between two
_WORST_ESTIMATE = 2.5  # as a multiple of the best


@dataclass
class Contest:
    """The candidates worth timing for some steps, which occur `count` times in the program."""

    entries: list[Entry]
    count: int = 0

    @property
    def weight(self) -> float:
        return self.count * self.entries[0].option.seconds


class Survey:
    """A `Judge` for one schedule.

    Where the best candidate is unqualified, a `hopeful` survey picks it all the same, so as to
    see the contests that would follow. Any other falls back on one that is safe.
    """

    def __init__(self, records: Records, hopeful: bool) -> None:
        self._records = records
        self._hopeful = hopeful
        self._contests: dict[Hashable, Contest] = {}

    @property
    def contests(self) -> list[Contest]:
        """Those that take the most time come first."""
        open_ = (contest for contest in self._contests.values() if contest.entries)
        return sorted(open_, key=lambda contest: -contest.weight)

    @property
    def is_complete(self) -> bool:
        return all(map(self.is_decided, self.contests))

    def is_decided(self, contest: Contest) -> bool:
        return bool(self._timed(contest)) or self._records.has_passed(contest.entries[0])

    def __call__(self, options: Sequence[Candidate]) -> Candidate | None:
        by_name = {option.name: option for option in options}
        contest = self._contest(options)
        contest.count += 1
        if timed := self._timed(contest):
            name = min(timed, key=timed.__getitem__)
            return replace(by_name[name], seconds=timed[name])
        for entry in contest.entries:
            if self._hopeful or self._records.has_passed(entry):
                return by_name[entry.option.name]
        return None if len(options[0].steps) > 1 else self._last_resort(options[-1])

    def _contest(self, options: Sequence[Candidate]) -> Contest:
        # Like layers are many, and writing out a source is the costly part of looking one up.
        key = (*(option.name for option in options), *map(_form, options[0].steps))
        if key not in self._contests:
            self._contests[key] = Contest(self._shortlist(options))
        return self._contests[key]

    def _shortlist(self, options: Sequence[Candidate]) -> list[Entry]:
        entries: list[Entry] = []
        taken: Counter[str] = Counter()
        for option in options:
            if entries and option.seconds > _WORST_ESTIMATE * entries[0].option.seconds:
                break
            if len(entries) < _SHORTLIST and taken[family(option)] < _MOST_OF_A_FAMILY:
                entry = self._records.entry(option)
                if not self._records.is_barred(entry):
                    entries.append(entry)
                    taken[family(option)] += 1
        return entries

    def _timed(self, contest: Contest) -> dict[str, float]:
        times = ((entry.option.name, self._records.seconds(entry)) for entry in contest.entries)
        return {name: seconds for name, seconds in times if seconds is not None}

    def _last_resort(self, simplest: Candidate) -> Candidate:
        """The simplest kernel needs no qualification, but is not used once it has failed."""
        if failure := self._records.get(self._records.entry(simplest).verdict_key):
            raise DeviceError(
                f"on {self._records.device.name}, no kernel works for {simplest.steps[0].name!r} "
                f"({simplest.name}: {failure}); update the driver, or use device='cpu'"
            )
        return simplest


def _form(step: Step) -> Hashable:
    """All of a step that its kernels' sources depend on."""
    views = step.reads + step.outputs
    placing = tuple((view.offset % VECTOR_BYTES, is_constant(view)) for view in views)
    return step.signature, placing, getattr(step, "fill", None) is None

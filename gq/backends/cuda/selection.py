"""Choosing the launches of a program. With the default judge it is a pure function."""

from collections.abc import Callable, Iterable, Sequence

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver import Device
from gq.backends.cuda.kernels import gemm, maps, plain, rows, windows
from gq.runtime.program import Program, Step

Family = Callable[[Step, Device], Iterable[Candidate]]
# Picks from candidates for the same steps, which come best first. It may correct the `seconds` of
# its pick, and may return None to reject a fusion.
Judge = Callable[[Sequence[Candidate]], Candidate | None]

FAMILIES: tuple[Family, ...] = (
    maps.candidates,
    rows.candidates,
    windows.candidates,
    gemm.candidates,
    plain.float_candidates,
)


def trust_estimates(options: Sequence[Candidate]) -> Candidate:
    """The judge that runs nothing."""
    return options[0]


def candidates(step: Step, device: Device) -> list[Candidate]:
    """Every way to run a step, by estimated time. A product's list ends with the plain kernel."""
    found = [option for family in FAMILIES for option in family(step, device)]
    names = {option.name for option in found}
    last = [option for option in plain.plain_candidates(step, device) if option.name not in names]
    return sorted(found, key=lambda option: option.seconds) + last


def schedule(program: Program, device: Device, judge: Judge = trust_estimates) -> list[Candidate]:
    """The launches that carry out `program`, in order."""
    chosen = []
    for step in program.steps:
        verdict = judge(candidates(step, device))
        assert verdict is not None, "only a fusion can be rejected"
        chosen.append(verdict)
    return chosen

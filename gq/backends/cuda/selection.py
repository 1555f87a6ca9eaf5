"""Choosing the launches of a program. With the default judge it is a pure function."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver import Device
from gq.backends.cuda.flow import Flow
from gq.backends.cuda.kernels import (
    attention,
    chain,
    gemm,
    hopper,
    inverted,
    mapped,
    maps,
    plain,
    rows,
    stem,
    windows,
)
from gq.runtime.program import Program, Step

Family = Callable[[Step, Device], Iterable[Candidate]]
# Finds the fused forms that end with a step.
Matcher = Callable[[Step, Flow, Device], Iterable[Candidate]]
# Picks from candidates for the same steps, which come best first. It may correct the `seconds` of
# its pick, and may return None to reject a fusion.
Judge = Callable[[Sequence[Candidate]], Candidate | None]

FAMILIES: tuple[Family, ...] = (
    maps.candidates,
    rows.candidates,
    windows.candidates,
    gemm.candidates,
    hopper.candidates,
    stem.candidates,
    plain.float_candidates,
)
MATCHERS: tuple[Matcher, ...] = (
    stem.fusions,
    mapped.fusions,
    chain.fusions,
    inverted.fusions,
    attention.fusions,
)


def trust_estimates(options: Sequence[Candidate]) -> Candidate:
    """The judge that runs nothing."""
    return options[0]


def fuse_everything(options: Sequence[Candidate]) -> Candidate:
    """The judge that gives a program's fully fused form, whether or not that is the faster."""
    best = options[0]
    return best if len(best.steps) == 1 else replace(best, seconds=0.0)


def candidates(step: Step, device: Device) -> list[Candidate]:
    """Every way to run a step, by estimated time. A product's list ends with the plain kernel."""
    found = [option for family in FAMILIES for option in family(step, device)]
    names = {option.name for option in found}
    last = [option for option in plain.plain_candidates(step, device) if option.name not in names]
    return _by_time(found) + last


def fusions(program: Program, device: Device) -> list[list[Candidate]]:
    """For each set of steps that can share a launch, the ways to do so, by estimated time."""
    flow = Flow(program)
    groups: dict[tuple[Step, ...], list[Candidate]] = {}
    for step, matcher in itertools.product(program.steps, MATCHERS):
        for option in matcher(step, flow, device):
            groups.setdefault(option.steps, []).append(option)
    return [_by_time(options) for steps, options in groups.items() if flow.can_wait(steps)]


def schedule(program: Program, device: Device, judge: Judge = trust_estimates) -> list[Candidate]:
    """The launches that carry out `program`, in order.

    Fusions that beat their steps' own launches are taken, those that save most first.
    """
    chosen: dict[Step, Candidate] = {}
    for step in program.steps:
        verdict = judge(candidates(step, device))
        assert verdict is not None, "only a fusion can be rejected"
        chosen[step] = verdict
    fused = filter(None, map(judge, fusions(program, device)))
    savings = {f: sum(chosen[step].seconds for step in f.steps) - f.seconds for f in fused}
    for option in sorted(savings, key=savings.__getitem__, reverse=True):
        if savings[option] > 0 and all(len(chosen[step].steps) == 1 for step in option.steps):
            chosen |= dict.fromkeys(option.steps, option)
    return [option for step, option in chosen.items() if step is option.steps[-1]]


def _by_time(options: Iterable[Candidate]) -> list[Candidate]:
    return sorted(options, key=lambda option: option.seconds)

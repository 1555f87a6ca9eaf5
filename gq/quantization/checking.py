"""The final check against float, and the search for the layers that spoil a model."""

import dataclasses
import heapq
from collections.abc import Iterable, Sequence

from gq.ir import Expr, IRModule, TensorType, Tuple, dims, post_order
from gq.progress import Progress
from gq.quantization.config import QConfig
from gq.quantization.noise import BEST_DB, Tally
from gq.quantization.points import display_name, is_marked, point_of
from gq.quantization.realization import realize_body
from gq.quantization.running import Runner
from gq.quantization.samples import Samples
from gq.quantization.table import ScaleTable

# The search runs the model about twice for each split. This bounds splits times nodes.
_SEARCH_BUDGET = 100_000
_MOST_SECOND_CHANCES = 16


class Checker:
    """Compares realized forms of an annotated model with float, on a few samples."""

    def __init__(self, annotated: IRModule, samples: Samples, config: QConfig) -> None:
        self._params, self._config = annotated.main.params, config
        self._batches = list(samples)
        probes = _find_probes(annotated)
        self._names, self.body = list(probes), Tuple(list(probes.values()))
        self._exact = list(self._run(self.body, 1))

    def measure(self, table: ScaleTable, expected_runs: int = 1) -> dict[str, float]:
        """The SQNR of each output in dB."""
        realized, _ = realize_body(self.body, table, self._config)
        tallies = {name: Tally() for name in self._names}
        for exact, actual in zip(self._exact, self._run(realized, expected_runs), strict=True):
            for tally, wanted, found in zip(tallies.values(), exact, actual, strict=True):
                tally.add(wanted, found)
        return {name: round(tally.sqnr_db, 2) for name, tally in tallies.items()}

    def _run(self, body: Expr, expected_runs: int) -> Iterable[list]:
        runs = len(self._batches) * expected_runs
        run = Runner(self._params, list(body), self._batches[0].sizes, runs)
        return (run(batch.arrays) for batch in self._batches)


def mend(checker: Checker, table: ScaleTable, goal: float, progress: Progress) -> ScaleTable:
    """`table` with the noisiest layers left in float, as few as bring each output to `goal` dB.

    The noises of layers add up, so a group of layers is at least as noisy as its worst member.
    Splitting the noisiest group each time finds the worst layers without measuring all the others.
    """
    order = post_order(checker.body)
    layers = [n.name for n in order if is_marked(n) and n.name not in table.float_layers]
    splits_left = max(_SEARCH_BUDGET // len(order), 4)

    def sqnr_without(floats: Iterable[str]) -> float:
        progress("Finding the noisiest layers", 0, None)
        trial = _with_float_layers(table, dict.fromkeys(floats, ""))
        return min(checker.measure(trial, len(layers)).values(), default=BEST_DB)

    guilty: dict[str, float] = {}
    groups: list[tuple[float, Sequence[str]]] = [(sqnr_without([]), layers)]
    while groups:
        sqnr, group = heapq.heappop(groups)
        if len(group) > 1 and splits_left:
            splits_left -= 1
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                heapq.heappush(groups, (sqnr_without(set(layers) - set(half)), half))
            continue
        guilty.update(dict.fromkeys(group, sqnr))
        if sqnr_without(guilty) >= goal:
            break
    # The last layers to be added may have made earlier, milder ones needless.
    for name in list(guilty)[-2::-1] if len(guilty) <= _MOST_SECOND_CHANCES else ():
        if sqnr_without(guilty.keys() - {name}) >= goal:
            del guilty[name]
    reason = "in int8 it holds the outputs to {:.1f} dB, and the goal is {:g} dB"
    return _with_float_layers(table, {name: reason.format(db, goal) for name, db in guilty.items()})


def _with_float_layers(table: ScaleTable, reasons: dict[str, str]) -> ScaleTable:
    return dataclasses.replace(table, float_layers={**table.float_layers, **reasons})


def _find_probes(annotated: IRModule) -> dict[str, Expr]:
    """The outputs to compare. Labels, indices and detections stand for the scores behind them."""
    main = annotated.main
    known = {name for param in main.params for n in param.shape for name in dims.names_in(n)}
    affected: set[Expr] = set()
    for node in post_order(main.body):
        if point_of(node) or not affected.isdisjoint(node.args):
            affected.add(node)

    def is_comparable(node: Expr) -> bool:
        type = node.checked_type
        return (
            isinstance(type, TensorType)
            and type.is_float
            and all(dims.names_in(size) <= known for size in type.shape)
        )

    comparable = set(filter(is_comparable, affected))
    probes = {}
    for name, output in zip(main.output_names, main.outputs, strict=True):
        if is_comparable(output):
            probes[name] = output
        else:
            behind = [node for node in post_order(output, stop=comparable) if node in comparable]
            probes.update({f"{name} (from {display_name(node)})": node for node in behind})
    return probes

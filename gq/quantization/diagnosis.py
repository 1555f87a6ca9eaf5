"""The error of a quantized model, layer by layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.ir import (
    Call,
    Constant,
    Expr,
    IRModule,
    calls,
    evaluate,
    find_users,
    post_order,
    rewrite,
    trace,
)
from gq.ir.evaluation import evaluate_node
from gq.ir.sizes import match_sizes
from gq.passes.inlining import inline_everything
from gq.quantization.arithmetic import lower
from gq.quantization.config import QConfig
from gq.quantization.layers import encode
from gq.quantization.noise import Tally
from gq.quantization.points import channel_axis, is_layer
from gq.quantization.preparation import prepare
from gq.quantization.record import LayerRecord


@dataclass(frozen=True)
class LayerError:
    name: str
    sqnr_db: float  # of its result in the quantized model, with the errors of all layers before
    own_sqnr_db: float  # when it is given the float model's operands: the error that it adds
    low: float  # of its input in the float model
    high: float
    clipped: float  # the share of those values that lie outside its range


def layer_errors(
    original: IRModule, quantized: IRModule, batches: Iterable[Mapping[str, np.ndarray]]
) -> list[LayerError]:
    """The errors of each layer that `quantize` made of `original`, in graph order."""
    exact, coarse = prepare(original).main, inline_everything(quantized).main
    saved = quantized.attrs.get("quantization", {}).get("layers", {})
    users = find_users(post_order(coarse.body))
    twins = {node.name: node for node in calls(coarse.body) if isinstance(node.op, ops.MatrixOp)}
    probes = {
        layer: _Probe(twin, users, LayerRecord.from_json(saved[layer.name]))
        for layer in calls(exact.body)
        if is_layer(layer) and layer.name in saved and (twin := twins.get(layer.name))
        if twin.type.is_integer and twin.shape == layer.shape
    }
    from_float = {node for layer in probes for node in (layer, *layer.args)}
    from_int8 = {node for probe in probes.values() for node in (probe.twin, probe.peaks)}
    for batch in batches:
        arrays = [batch[name] for name in exact.input_types]
        sizes = match_sizes(exact.input_types, [array.shape for array in arrays])
        values = {}
        for function, kept in ((exact, from_float), (coarse, from_int8)):
            steps = trace(function.body, dict(zip(function.params, arrays, strict=True)), sizes)
            values.update({node: value for node, value in steps if node in kept})
        for layer, probe in probes.items():
            probe.update(layer, values, sizes)
    return [probe.result(layer.name) for layer, probe in probes.items()]


class _Probe:
    """Follows one integer layer."""

    def __init__(self, twin: Call, users: Mapping[Expr, list[Expr]], record: LayerRecord) -> None:
        self.twin, self.record = twin, record
        self.peaks = _factor_after(twin, users) if record.grids[0].is_per_row else None
        self.total, self.own = Tally(), Tally()
        self.low, self.high = np.inf, -np.inf
        self.clipped = self.count = 0

    def update(self, layer: Call, values: Mapping[Expr, np.ndarray], sizes: dict[str, int]) -> None:
        peaks = values[self.peaks] if self.peaks else 1
        self.total.add(values[layer], self._real(values[self.twin], peaks))
        grids = self.record.grids
        encoded = [
            encode(Constant(values[x]), grid, channel_axis(layer) - layer.type.rank + x.type.rank)
            for x, grid in zip(layer.args, grids, strict=False)
        ]
        operands = [_value(x.integers) for x in encoded]
        operands += map(evaluate, self.twin.args[len(grids) :])
        peaks = _value(encoded[0].peaks) if encoded[0].peaks else 1
        self.own.add(values[layer], self._real(evaluate_node(self.twin, operands, sizes), peaks))
        data = values[layer.args[0]]
        self.low, self.high = data.min(initial=self.low), data.max(initial=self.high)
        self.count += data.size
        if not grids[0].is_per_row:
            (start, end), margin = grids[0].span, grids[0].scale / 2
            self.clipped += int(np.count_nonzero((data < start - margin) | (data > end + margin)))

    def result(self, name: str) -> LayerError:
        seen = float(self.low), float(self.high), self.clipped / max(self.count, 1)
        return LayerError(name, self.total.sqnr_db, self.own.sqnr_db, *seen)

    def _real(self, sums: np.ndarray, peaks: np.ndarray | int) -> np.ndarray:
        readout = self.record.readout
        return (sums - readout.origin) * peaks * readout.scale + readout.offset


def _factor_after(sums: Expr, users: Mapping[Expr, list[Expr]]) -> Expr:
    """What `sums` are multiplied by first, with or without a cast between."""
    reader = users[sums][0]
    return reader.args[1] if len(reader.args) > 1 else _factor_after(reader, users)


def _value(node: Expr) -> np.ndarray:
    return evaluate(rewrite(node, lambda call: lower(call, QConfig())))

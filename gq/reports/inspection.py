"""What a model holds: its inputs and outputs, its matrix layers, and what runs on the host."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gq.formats.models import load
from gq.ir import Call, Constant, Expr, Function, IRModule, Kind, Var, calls, dims, post_order
from gq.ir.types import BYTE_DTYPES
from gq.ops import MatrixOp
from gq.ops.regions import Offloaded
from gq.passes.expansion import expand_to_primitives
from gq.passes.pipelines import prepare
from gq.runtime.stages import is_host_call

# For a dimension that calibration never saw, by the rank of the input that has it.
_IMAGE_SIDE = 224
_SEQUENCE_LENGTH = 128


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: list[int | str]
    dtype: str


@dataclass(frozen=True)
class Layer:
    """A convolution, dense layer or matrix product. A scale is its least and greatest value."""

    name: str
    operator: str
    operand_dtypes: list[str]
    shape: list[int | str]
    macs: int
    int8: bool
    input_scale: list[float] | None  # None if it is taken for each row at run time, or not known
    weight_scale: list[float] | None
    why_float: str | None


@dataclass(frozen=True)
class HostRegion:
    """Work that gq has no kernels for, and hands to NumPy or an outside backend."""

    name: str
    operator: str


@dataclass(frozen=True)
class Inspection:
    """`dataclasses.asdict` of this is the JSON of `gq inspect`."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    sizes: dict[str, int]  # at which multiply-accumulates are counted
    layers: list[Layer]
    operators: dict[str, int]
    host_regions: list[HostRegion]
    macs: int
    int8_mac_fraction: float
    identical_bits: bool  # on every backend, batch size and thread count
    constant_bytes: int
    images: dict[str, Any] | None
    quantization: dict[str, Any] | None


def inspect(model: Any) -> Inspection:
    """Describe a model, or the model at a path."""
    module = load(model)
    main = prepare(module).main
    nodes = post_order(main.body)
    all_calls = [node for node in nodes if isinstance(node, Call)]
    record = dict(module.attrs.get("quantization", {}))
    sizes = typical_sizes(module)
    layers = [layer for call in all_calls if (layer := _layer(call, sizes, record))]
    record.pop("layers", None)
    macs = sum(layer.macs for layer in layers)
    host_regions = [HostRegion(c.name, _host_label(c)) for c in all_calls if is_host_call(c)]
    return Inspection(
        inputs=[Tensor(x.name, _printable(x.shape), x.dtype) for x in main.params],
        outputs=_outputs(main),
        sizes=sizes,
        layers=layers,
        operators=dict(Counter(call.op.label for call in all_calls).most_common()),
        host_regions=host_regions,
        macs=macs,
        int8_mac_fraction=sum(layer.macs for layer in layers if layer.int8) / max(macs, 1),
        identical_bits=not host_regions and not any(map(_is_float_product, all_calls)),
        constant_bytes=sum(node.data.nbytes for node in nodes if isinstance(node, Constant)),
        images=module.attrs.get("images"),
        quantization=record or None,
    )


def typical_sizes(module: IRModule) -> dict[str, int]:
    """Each named dimension of the inputs at its calibration size, or else at a common one."""
    sizes: dict[str, int] = {}
    for type in module.main.input_types.values():
        for axis, size in enumerate(type.shape):
            common = 1 if axis == 0 else _IMAGE_SIDE if type.rank == 4 else _SEQUENCE_LENGTH
            for name in dims.names_in(size):
                sizes.setdefault(name, common)
    return sizes | module.attrs.get("quantization", {}).get("sizes", {})


def _products(call: Call) -> list[Call]:
    """The call itself, or the matrix layers that it expands to."""
    if isinstance(call.op, MatrixOp):
        return [call]
    if call.op.kind is not Kind.ANCHOR:
        return []
    alone = call.with_args(
        [arg if isinstance(arg, Constant) else _stand_in(arg) for arg in call.args]
    )
    return [inner for inner in calls(expand_to_primitives(alone)) if isinstance(inner.op, MatrixOp)]


def _stand_in(node: Expr) -> Var:
    return Var(node.name, node.checked_type)


def _is_float_product(call: Call) -> bool:
    return any(product.args[0].type.is_float for product in _products(call))


def _layer(call: Call, sizes: Mapping[str, int], record: Mapping[str, Any]) -> Layer | None:
    products = _products(call)
    if not products:
        return None
    dtypes = [operand.dtype for operand in products[0].args[:2]]
    int8 = BYTE_DTYPES.issuperset(dtypes)
    scales = record.get("layers", {}).get(call.name, {})
    return Layer(
        name=call.name,
        operator=call.op.label,
        operand_dtypes=dtypes,
        shape=_printable(call.shape),
        macs=sum(_macs(product, sizes) for product in products),
        int8=int8,
        input_scale=scales.get("input_scale"),
        weight_scale=scales.get("weight_scale"),
        why_float=None if int8 else record.get("float_layers", {}).get(call.name),
    )


def _macs(product: Call, sizes: Mapping[str, int]) -> int:
    assert isinstance(product.op, MatrixOp)
    count = product.type.size * product.op.reduction_length(*product.args)
    # A size that a host operator finds from the data counts as 1.
    return dims.resolve(count, {name: sizes.get(name, 1) for name in dims.names_in(count)})


def _host_label(call: Call) -> str:
    """Who runs the call and, for a region, the operators in it."""
    inside = calls(call.op.function.body) if isinstance(call.op, Offloaded) else [call]
    names = (name for inner in inside for name in getattr(inner.op, "op_types", [inner.op.label]))
    listed = ", ".join(dict.fromkeys(names))
    return listed if listed == call.op.label else f"{call.op.label}: {listed}"


def _outputs(main: Function) -> list[Tensor]:
    named = zip(main.output_names, main.outputs, strict=True)
    return [Tensor(name, _printable(output.shape), output.dtype) for name, output in named]


def _printable(shape: dims.Shape) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in shape]

"""Whether, and how finely, a model's input may be cut into batches."""

from collections.abc import Iterable, Sequence

from gq import ops
from gq.formats.datasets.samples import batch_axis
from gq.ir import (
    Call,
    Dim,
    Expr,
    Function,
    Kind,
    TensorType,
    Tuple,
    calls,
    dims,
    evaluate,
    free_vars,
    post_order,
)
from gq.ir.sizes import match_sizes
from gq.passes.expansion import expand_to_primitives

# The elements in a batch's largest tensor: enough to fill the device, and no more.
_CPU_ELEMENTS = 1 << 23
_GPU_ELEMENTS = 1 << 27
_MAX_BATCH = 4096
_TRIAL_BATCH, _TRIAL_SIZE = 3, 16


class BatchSizer:
    """Picks a batch size, as a power of two, from the shapes of one sample."""

    def __init__(self, function: Function, on_gpu: bool) -> None:
        self._types = function.input_types
        self._budget = _GPU_ELEMENTS if on_gpu else _CPU_ELEMENTS
        types = {node.checked_type for node in post_order(function.body)}
        sizes = {type.size for type in types if isinstance(type, TensorType)}
        self._sizes = [size for size in sizes if dims.names_in(size)]

    def __call__(self, sample_shapes: Sequence[tuple[int, ...]]) -> int:
        known = match_sizes(self._types, [(1, *shape) for shape in sample_shapes])
        sizes = (dims.resolve(size, known) for size in self._sizes if _is_known(size, known))
        fitting = min(self._budget // max(1, *sizes, 1), _MAX_BATCH)
        return 1 << max(fitting.bit_length() - 1, 0)


def leads_with_samples(function: Function) -> list[bool]:
    """For each output, whether its axis 0 runs over the samples."""
    if batch_axis(function.input_types) is None:
        return [False] * len(function.outputs)
    leading = {param.shape[:1] for param in function.params}
    return [output.shape[:1] in leading for output in function.outputs]


def samples_are_independent(function: Function) -> bool:
    """False if a sample's result may depend on the others in its batch, or on its place there."""
    if not all(leads_with_samples(function)):
        return False
    batch = {name for param in function.params for name in dims.names_in(param.shape[0])}

    def mentions_batch(sizes: Iterable[Dim]) -> bool:
        return any(dims.names_in(size) & batch for size in sizes)

    gathers = (call for call in calls(function.body) if isinstance(call.op, ops.Gather))
    across = (call for call in gathers if mentions_batch(_mixed_sizes(call)))
    if not all(_reads_own_rows(call, function, batch) for call in across):
        return False
    body = expand_to_primitives(Tuple(function.outputs))
    mixed: set[Expr] = set()
    for node in post_order(body):
        # A gather uses the batch's size and positions only to find each sample's own rows.
        args = node.args[:1] if isinstance(node, Call) and node.op == ops.Take() else node.args
        shape = node.shape if isinstance(node.checked_type, TensorType) else ()
        pairs_samples = sum(mentions_batch([size]) for size in shape) > 1
        if pairs_samples or mentions_batch(_mixed_sizes(node)) or not mixed.isdisjoint(args):
            mixed.add(node)
    return body not in mixed


def _reads_own_rows(gather: Call, function: Function, batch: set[str]) -> bool:
    """True for a gather from flattened samples in which each one indexes only its own part.

    PyTorch's exporter spells an attention mask this way.
    """
    indices = gather.args[1]
    if free_vars(indices) or indices.shape[:1] != function.params[0].shape[:1]:
        return False
    names = {name for x in function.params for size in x.shape for name in dims.names_in(size)}
    sizes = {name: _TRIAL_BATCH if name in batch else _TRIAL_SIZE for name in names}
    [length] = _mixed_sizes(gather)
    owners = evaluate(indices, sizes=sizes) * _TRIAL_BATCH // dims.resolve(length, sizes)
    return all((own == sample).all() for sample, own in enumerate(owners))


def _mixed_sizes(node: Expr) -> Sequence[Dim]:
    """The sizes of the axes along which `node` combines, moves or counts elements."""
    match node:
        case Call(ops.Reduce(axes=axes), (x,)):
            return [x.shape[axis] for axis in axes]
        case Call(ops.Gather(axis), (x, _)):
            return [x.shape[axis]]
        case Call(ops.Concatenate(axis)):
            return [node.shape[axis]]
        case Call(ops.Conv() | ops.Pool(), (x, *_)):
            return x.shape[2:]
        case Call(ops.Dense() | ops.BatchMatmul(), (x, _)):
            return x.shape[-1:]
        case Call(ops.Slice(begin, size, step), (x,)):
            cuts = zip(x.shape, begin, size, step, strict=True)
            return [whole for whole, *cut in cuts if cut != [0, whole, 1]]
        case Call(ops.Arange(size)):
            return [size]
        case Call(ops.Sizes(values)):
            return values
        case Call(op, args) if op.kind is Kind.OPAQUE:
            return [size for arg in args for size in arg.shape]
    return []


def _is_known(size: Dim, known: Iterable[str]) -> bool:
    return dims.names_in(size).issubset(known)

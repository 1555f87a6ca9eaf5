"""Einstein sums, as transposes around matrix products."""

import string
from collections import Counter
from collections.abc import Collection

from gq import ops
from gq.formats.onnx.converters.layers import matrix_product
from gq.formats.onnx.node import Node, converts
from gq.ir import Expr, dims, require

_Labelled = tuple[Expr, str]


@converts("Einsum")
def einsum(node: Node, *operands: Expr) -> Expr:
    labels, result = _parse(node.get("equation"), operands)
    (x, has), *rest = map(_diagonals, operands, labels)
    for index, other in enumerate(rest):
        later = result + "".join(names for _, names in rest[index + 1 :])
        x, has = _contract((x, has), other, later)
    x, has = _sum_except(x, has, result)
    return ops.transpose(x, [has.index(label) for label in result]).astype(operands[0].dtype)


def _parse(equation: str, operands: tuple[Expr, ...]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with digits for the axes that `...` stands for."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    labels, longest = [], ""
    for term, operand in zip(left.split(","), operands, strict=True):
        hidden = string.digits[: operand.type.rank - len(term) + 3][::-1] if "..." in term else ""
        labels.append(term.replace("...", hidden))
        longest = max(longest, hidden, key=len)
        require(len(labels[-1]) == operand.type.rank, f"{term!r} does not fit {operand.type}")
    if not arrow:
        uses = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(label for label, count in uses.items() if count == 1))
    return labels, result.replace("...", longest)


def _diagonals(x: Expr, labels: str) -> _Labelled:
    """A label that repeats takes the diagonal of its axes."""
    for label, count in Counter(labels).items():
        if count > 1:
            size = x.shape[labels.index(label)]
            own = [axis for axis, name in enumerate(labels) if name == label]
            others = [axis for axis, name in enumerate(labels) if name != label]
            flat = ops.reshape(ops.transpose(x, others + own), [*(x.shape[i] for i in others), -1])
            step = sum(dims.resolve(size, {}) ** power for power in range(count))
            x, labels = ops.window(flat, -1, 0, size, step), labels.replace(label, "") + label
    return x, labels


def _sum_except(x: Expr, labels: str, kept: Collection[str]) -> _Labelled:
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    return ops.reduce("sum", x, summed), "".join(label for label in labels if label in kept)


def _contract(left: _Labelled, right: _Labelled, kept: str) -> _Labelled:
    a, in_a = _sum_except(*left, kept + right[1])
    b, in_b = _sum_except(*right, kept + left[1])
    batch = [label for label in in_a if label in in_b and label in kept]
    inner = [label for label in in_a if label in in_b and label not in kept]
    rows = [label for label in in_a if label not in in_b]
    columns = [label for label in in_b if label not in in_a]
    a = ops.transpose(a, [in_a.index(label) for label in batch + rows + inner])
    b = ops.transpose(b, [in_b.index(label) for label in batch + inner + columns])
    lead = len(batch)
    tall, wide = a.shape[lead : lead + len(rows)], b.shape[lead + len(inner) :]
    depth = dims.product(a.shape[lead + len(rows) :])
    a = ops.reshape(a, (*a.shape[:lead], dims.product(tall), depth))
    b = ops.reshape(b, (*b.shape[:lead], depth, dims.product(wide)))
    product = matrix_product(a, b).astype(a.dtype) if inner else a * b
    return ops.reshape(product, product.shape[:lead] + tall + wide), "".join(batch + rows + columns)

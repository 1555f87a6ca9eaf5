"""Layouts by name: a capital is an axis, and `16c` is an inner block of 16 from axis `C`."""

import re
from dataclasses import dataclass

from gq.ir import Dim, Expr, Kind, dims, require
from gq.ops.base import Composite
from gq.ops.movement import reshape, transpose

SPATIAL_AXES = {1: "W", 2: "HW", 3: "DHW"}


def parse_layout(layout: str) -> list[tuple[str, int]]:
    """Each axis as its letter and its block size, which is 0 for a capital."""
    require(re.fullmatch(r"([A-Z]|[1-9]\d*[a-z])+", layout), f"{layout!r} is not a layout")
    return [(letter, int(size or 0)) for size, letter in re.findall(r"(\d*)([A-Za-z])", layout)]


@dataclass(frozen=True)
class LayoutTransform(Composite):
    src_layout: str
    dst_layout: str
    name, kind = "layout_transform", Kind.VIEW

    def expand(self, x: Expr) -> Expr:
        source, target = parse_layout(self.src_layout), parse_layout(self.dst_layout)
        require(len(source) == x.type.rank, f"its rank is not that of {self.src_layout}")
        axes = [letter for letter, block in target if not block]
        alike = sorted(axes) == sorted(letter for letter, block in source if not block)
        require(alike, f"{self.src_layout} and {self.dst_layout} have different axes")

        def parts(layout: list[tuple[str, int]], axis: str) -> list[int]:
            found = [i for i, (letter, _) in enumerate(layout) if letter.upper() == axis]
            return sorted(found, key=lambda i: layout[i][1] > 0)

        shape: list[Dim] = []
        for axis in axes:
            whole = dims.product(x.shape[i] for i in parts(source, axis))
            blocks = [target[i][1] for i in parts(target, axis)[1:]]
            block = dims.product(blocks)
            require(dims.may_equal(whole % block, 0), f"{block} does not divide {axis} = {whole}")
            shape += [whole // block, *blocks]
        grouped = reshape(transpose(x, [i for axis in axes for i in parts(source, axis)]), shape)
        positions = [i for axis in axes for i in parts(target, axis)]
        return transpose(grouped, [positions.index(i) for i in range(len(target))])


def relayout(x: Expr, source: str, target: str) -> Expr:
    return x if source == target else LayoutTransform(source, target)(x)

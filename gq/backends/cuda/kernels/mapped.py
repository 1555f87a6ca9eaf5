"""An elementwise step fused into the pointwise layer that reads it, as after a channel gate."""

from collections.abc import Iterator
from dataclasses import replace

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import VECTOR_BYTES, Space, reshaped
from gq.backends.cuda.codegen.text import ints, template
from gq.backends.cuda.driver import Device
from gq.backends.cuda.flow import Flow, has_side_channel, pixel_shape
from gq.backends.cuda.kernels.gemm import tilings
from gq.backends.cuda.kernels.product import Product, Source, is_pointwise, is_ungrouped
from gq.runtime.program import Step

_MOST_BYTES_AN_ELEMENT = 6  # that the formula loads; a thread holds four runs of them at once


def fusions(last: Step, flow: Flow, device: Device) -> Iterator[Candidate]:
    if not is_ungrouped(last) or not is_pointwise(last):
        return
    producer, product = flow.conversion(last), Product.of(last)
    if not producer or not product or has_side_channel([producer, last]):
        return
    space = Space.of(producer, arrange=lambda view: reshaped(view, pixel_shape(last)))
    space = space.with_run(VECTOR_BYTES)
    moving = [view for view in space.inputs if view.strides[-1]]
    contiguous = all(view.strides[-1] == 1 for view in moving)
    if contiguous and sum(view.buffer.itemsize for view in moving) <= _MOST_BYTES_AN_ELEMENT:
        kind = template("Computed", c_type(last.image.dtype), "Producer")
        a = Source(kind, 2, lambda memory: (space.argument(memory), *ints(space.columns)), space)
        yield from tilings(replace(product, a=a, producer=producer), device)

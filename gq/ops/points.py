"""The mark that the quantizer's annotation leaves on a tensor."""

from dataclasses import dataclass

import numpy as np

from gq.ir import Expr, Kind, Op, TensorType, require


@dataclass(frozen=True)
class Point(Op):
    """Its operand, marked to be quantized. Until it is realized it changes nothing.

    `key` names its entry in the table of scales, which uses of one tensor may share. The mark is
    void if layer `owner` stays float. Scales may vary along `axes`. The role is one of:

    - "data": what a convolution or dense layer reads, or a tensor that is stored between two;
    - "factor": an operand of a matrix product, which takes no zero point;
    - "weight": a layer's constant weights, whose key is the layer's name.
    """

    key: str
    role: str = "data"
    owner: str = ""
    axes: tuple[int, ...] = ()
    name, kind, foldable = "simulated_quantize", Kind.ELEMENTWISE, False

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == "float32", "it takes float32")
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def expand(self, x: Expr) -> Expr:
        return x

"""The passes that lower qnn operators. `gq.build` needs neither."""

from gq import ops
from gq.passes import standard
from gq.passes.canonical import expanding
from gq.passes.manager import Pass


def CanonicalizeOps() -> Pass:
    """Replace qnn operators by plain integer ones."""
    return standard.rule_pass("QnnCanonicalize", 1, expanding(ops.QnnOp))


def Legalize() -> Pass:
    """Apply each operator's "FTVMQnnLegalize" hook, and lower what is left."""
    return standard.Legalize("FTVMQnnLegalize")

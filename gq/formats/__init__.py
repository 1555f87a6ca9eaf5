"""Reading and writing models and datasets."""

import copyreg

from gq.formats.native import from_bytes, to_bytes
from gq.ir import IRModule

# A module pickles as a .gq file does, since pickle itself would recurse over the graph.
copyreg.pickle(IRModule, lambda module: (from_bytes, (to_bytes(module),)))

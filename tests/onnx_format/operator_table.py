"""The manual's table of operators. `python -m tests.onnx_format.operator_table` rewrites it."""

from collections import defaultdict
from pathlib import Path

from gq.formats.onnx.node import CONVERTERS

MANUAL = Path(__file__).parents[2] / "docs" / "onnx.md"
MARKER = (
    "<!-- The rest of this page is written by `python -m tests.onnx_format.operator_table`. -->\n"
)
# These have no converter: gq runs the function body by which the standard defines them.
BY_DEFINITION = (
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CenterCropPad",
    "HammingWindow",
    "HannWindow",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
)


def current_manual():
    groups = defaultdict(list)
    for (domain, name), converter in sorted(CONVERTERS.items()):
        groups[domain, converter.note].append(name)
    groups["", "with a condition that is constant or follows from fixed sizes"].append("If")
    groups["", "through the standard's function body"].extend(BY_DEFINITION)
    rows = [
        f"| {domain or 'ai.onnx'} | {', '.join(names)} | {note} |\n"
        for (domain, note), names in sorted(
            groups.items(), key=lambda g: (g[0][0], -len(g[1]), g[1])
        )
    ]
    prose = MANUAL.read_text().partition(MARKER)[0]
    return "".join(
        [prose, MARKER, "\n| Domain | Operators | Notes |\n| --- | --- | --- |\n", *rows]
    )


if __name__ == "__main__":
    MANUAL.write_text(current_manual())

"""Launches and bytes moved by one forward pass on a GPU, counted from its plan. Nothing is run.

    python -m bench.traffic MODELS_DIR [--batches 1 128]

MODELS_DIR comes from `bench.models`; a model that has not been quantized yet is quantized first.
A launch's bytes are the distinct tensor and weight bytes that it reads and writes, whether L2 or
DRAM serves them. The least possible is one launch that touches only inputs, weights and outputs.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import gq
from bench import peers
from bench.cpu_models import first_samples, int8_model, print_header, print_row
from gq.backends.cuda.candidate import Candidate, bytes_moved
from gq.backends.cuda.driver import H100
from gq.backends.cuda.selection import candidates, fuse_everything, schedule
from gq.ir.sizes import match_sizes
from gq.passes.pipelines import prepare
from gq.runtime.lowering import lower
from gq.runtime.program import Program


def least_bytes(program: Program) -> int:
    written = {view.buffer for step in program.steps for view in step.outputs}
    results = {view.buffer for view in program.outputs}
    return bytes_moved(program.steps, hidden=frozenset(written - results))


def tally(launches: Sequence[Candidate]) -> str:
    return f"{len(launches)} / {sum(launch.bytes_moved for launch in launches) / 1e6:,.1f}"


def print_model(folder: Path, batches: Sequence[int]) -> None:
    function = prepare(gq.load(int8_model(folder)), None).main
    sample = first_samples(folder, 1)
    for batch in batches:
        shapes = [(batch, *sample[name].shape[1:]) for name in function.input_types]
        program = lower(function, match_sizes(function.input_types, shapes))
        forms = (
            [candidates(step, H100)[0] for step in program.steps],
            schedule(program, H100),
            schedule(program, H100, fuse_everything),
        )
        print_row(folder.name, batch, *map(tally, forms), f"1 / {least_bytes(program) / 1e6:,.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--names", nargs="+", default=peers.NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 128])
    options = parser.parse_args()
    print("Launches / MB, planned for an H100")
    print_header(
        "Model", "Batch", "Unfused", "Cost model's choice", "Fully fused", "Least possible"
    )
    for name in options.names:
        print_model(options.models / name, options.batches)


if __name__ == "__main__":
    main()

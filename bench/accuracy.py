"""Quantize the reference models with gq and its peers, and compare their logits with float.

    python -m bench.accuracy MODELS_DIR

MODELS_DIR is what `bench.models` fills. Each model is quantized with default options in a process
of its own, and saved as `model.gq`. The peers' figures are measured once and kept beside it.
"""

import argparse
import statistics
from pathlib import Path

import gq
from bench import peers

_REFINEMENTS = ["channel_scales", "row_scales", "compensate_rounding", "bias_correction"]
_COLUMNS = [
    "Model",
    "gq, dB",
    "Best peer, dB",
    "Lead, dB",
    "Top-1 agreement",
    "int8 MACs",
    "CPU s: gq / NNCF",
    "Peak MB: gq / NNCF",
]


def quantize(folder: Path, target: Path, without: str | None) -> None:
    config = gq.qconfig(mend=False, **{without: False}) if without else None
    model = gq.load(folder / "model.onnx")
    gq.save(gq.quantize(model, dataset=folder / "calibration.npz", config=config), target)


def measure(folder: Path, without: str | None) -> dict[str, float]:
    target = folder / (f"without_{without}.gq" if without else "model.gq")
    cost = peers.measured(quantize, folder, target, without)
    model = gq.load(target)
    engine = gq.build(model, device="cpu")
    logits = peers.logits(lambda batch: next(iter(engine.run(batch).values())), folder)
    return peers.score(logits, folder) | cost | {"int8": gq.inspect(model).int8_mac_fraction}


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=peers.NAMES, default=peers.NAMES)
    parser.add_argument("--without", choices=_REFINEMENTS, help="switch one refinement off")
    options = parser.parse_args()
    print_row(_COLUMNS)
    print_row(["---"] * len(_COLUMNS))
    leads = []
    for name in options.models:
        folder = options.folder / name
        ours, theirs = measure(folder, options.without), peers.results(folder)
        recipe, best = max(theirs.items(), key=lambda entry: entry[1]["sqnr_db"])
        nncf = theirs.get("nncf_transformer", theirs["nncf"])
        leads.append(ours["sqnr_db"] - best["sqnr_db"])
        print_row(
            [
                name,
                f"{ours['sqnr_db']:.1f}",
                f"{best['sqnr_db']:.1f} ({recipe})",
                f"{leads[-1]:.1f}",
                f"{ours['top1_agreement']:.1%}",
                f"{ours['int8']:.1%}",
                f"{ours['cpu_seconds']:.1f} / {nncf['cpu_seconds']:.1f}",
                f"{ours['peak_mb']:.0f} / {nncf['peak_mb']:.0f}",
            ]
        )
    print(f"\nLead over the best peer: {min(leads):.1f} dB at least, ", end="")
    print(f"{statistics.mean(leads):.1f} dB on average.")


if __name__ == "__main__":
    main()

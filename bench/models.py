"""Fetch the reference models from Hugging Face and export them to ONNX, with their datasets.

    python -m bench.models MODELS_DIR --data DATA_DIR

DATA_DIR holds `imagenet/{calibration,evaluation}/*.jpg` (224x224) and
`sst2/{calibration,evaluation}.tsv`. Each model gets a folder with `model.onnx` and, given
DATA_DIR, `calibration.npz` and `evaluation.npz`.
"""

import argparse
import csv
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

TIMM_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
}
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
NAMES = [*TIMM_MODELS, "distilbert", "vit"]
TOKENS = 64
IMAGENET_NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
VIT_NORMALISATION = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


class ImageLogits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).logits


class TextLogits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def create(name: str, pretrained: bool = True) -> torch.nn.Module:
    """The model in PyTorch; with random weights it needs no network."""
    if name in TIMM_MODELS:
        import timm

        return timm.create_model(TIMM_MODELS[name], pretrained=pretrained).eval()
    import transformers as hf

    if name == "vit":
        vit = hf.ViTForImageClassification
        model = vit.from_pretrained(VIT) if pretrained else vit(hf.ViTConfig(num_labels=1000))
        return ImageLogits(model).eval()
    bert = hf.DistilBertForSequenceClassification
    model = bert.from_pretrained(DISTILBERT) if pretrained else bert(hf.DistilBertConfig())
    return TextLogits(model).eval()


def random_inputs(name: str, batch: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if name == "distilbert":
        ids = rng.integers(1000, 30000, (batch, TOKENS))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return {"input": rng.standard_normal((batch, 3, 224, 224), np.float32)}


def export(name: str, model: torch.nn.Module, path: Path, legacy: bool = False) -> None:
    """Write ONNX with a dynamic batch (and sequence), by the default or the older exporter."""
    inputs = random_inputs(name, 2)
    axes = {0: "batch", 1: "sequence"} if name == "distilbert" else {0: "batch"}
    if legacy:
        dynamic = {"dynamo": False, "dynamic_axes": dict.fromkeys(inputs, axes)}
    else:
        dynamic = {"dynamic_shapes": tuple(axes for _ in inputs), "verbose": False}
    examples = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(
        model, examples, path, input_names=list(inputs), output_names=["logits"], **dynamic
    )


def dataset(name: str, data: Path, split: str) -> dict[str, np.ndarray]:
    if name == "distilbert":
        return _sentences(data / "sst2" / f"{split}.tsv")
    mean, deviation = VIT_NORMALISATION if name == "vit" else IMAGENET_NORMALISATION
    files = sorted((data / "imagenet" / split).glob("*.jpg"))
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    images = (pixels / np.float32(255) - np.float32(mean)) / np.float32(deviation)
    return {"input": np.ascontiguousarray(images.transpose(0, 3, 1, 2))}


def _sentences(path: Path) -> dict[str, np.ndarray]:
    from transformers import AutoTokenizer

    with path.open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        sentences = [row["sentence"] for row in rows]
    tokens = AutoTokenizer.from_pretrained(DISTILBERT)(
        sentences, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np"
    )
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--legacy", action="store_true", help="use the TorchScript exporter")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()
    for name in options.models:
        folder = options.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        model = create(name, pretrained=not options.random_weights)
        export(name, model, folder / "model.onnx", options.legacy)
        if options.data:
            for split in ("calibration", "evaluation"):
                np.savez(folder / f"{split}.npz", **dataset(name, options.data, split))


if __name__ == "__main__":
    main()

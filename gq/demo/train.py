"""Train the demo's CNN and write it, with its data, beside this script.

    python -m gq.demo.train        # needs PyTorch, onnxscript and scikit-learn

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, 1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from torch import nn

from gq.demo import DATA_FILE, MODEL_FILE, as_input

TRAINING_SAMPLES = 1200
CALIBRATION_SAMPLES = 200
EPOCHS = 20
BATCH = 50


def block(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU()))


def network() -> nn.Module:
    layers = OrderedDict[str, nn.Module](
        block1=block(1, 32),
        block2=block(32, 32),
        pool=nn.MaxPool2d(2),
        block3=block(32, 64),
        average=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(64, 10),
    )
    return nn.Sequential(layers)


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    steps = EPOCHS * len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def export(model: nn.Module, example: torch.Tensor, path: Path) -> None:
    program = torch.onnx.export(
        model,
        (example,),
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    onnx.save(proto, path)


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    pixels, labels = digits.images[order].astype(np.uint8), digits.target[order]
    images = torch.from_numpy(as_input(pixels[:TRAINING_SAMPLES]))
    export(train(images, torch.from_numpy(labels[:TRAINING_SAMPLES])), images[:2], MODEL_FILE)
    np.savez_compressed(
        DATA_FILE,
        calibration=pixels[:CALIBRATION_SAMPLES],
        test=pixels[TRAINING_SAMPLES:],
        labels=labels[TRAINING_SAMPLES:].astype(np.uint8),
    )


if __name__ == "__main__":
    main()

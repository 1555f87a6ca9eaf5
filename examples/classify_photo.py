"""Quantize a pretrained ResNet-50 on a folder of photographs, and classify another one.

    pip install torch timm onnxscript
    python examples/classify_photo.py PHOTOS_FOLDER photo.jpg

About a hundred photographs of any kind will do; they need no labels.
"""

import argparse

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo

import gq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a folder of photographs")
    parser.add_argument("photo")
    options = parser.parse_args()

    network = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    model = gq.load(network, example_inputs=(torch.zeros(2, 3, 224, 224),))
    model = gq.with_normalization(model, "imagenet")
    gq.save(gq.quantize(model, dataset=options.calibration), "resnet50.gq")

    # The normalisation is in the file, so `gq run resnet50.gq photo.jpg` does the same.
    gq.run_dataset("resnet50.gq", options.photo, "scores.npz")
    [[scores]] = np.load("scores.npz").values()
    probabilities = torch.from_numpy(scores).softmax(0)
    for probability, index in zip(*probabilities.topk(5), strict=True):
        print(f"{probability:6.1%}  {ImageNetInfo().index_to_description(int(index))}")


if __name__ == "__main__":
    main()

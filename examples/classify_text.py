"""Quantize a sentiment classifier on a file of sentences, and classify some more.

    pip install torch transformers onnxscript
    python examples/classify_text.py sentences.txt "A warm, funny film." "Two hours I want back."

The file holds a hundred or so sentences like those that the model will meet, one a line.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gq

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ["input_ids", "attention_mask"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text file of sentences")
    parser.add_argument("sentences", nargs="+")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    network = AutoModelForSequenceClassification.from_pretrained(NAME).eval()

    def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
        tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="np")
        return {name: tokens[name] for name in INPUTS}

    calibration = tokenize(options.calibration.read_text("utf-8").splitlines())
    torch.onnx.export(
        network,
        tuple(torch.from_numpy(array[:2]) for array in calibration.values()),
        "distilbert.onnx",
        input_names=INPUTS,
        output_names=["logits"],
        dynamic_shapes=tuple({0: "batch", 1: "sequence"} for _ in INPUTS),
        verbose=False,
    )
    engine = gq.build(gq.quantize(gq.load("distilbert.onnx"), dataset=calibration))

    logits = engine.run(tokenize(options.sentences))["logits"]
    for sentence, label in zip(options.sentences, logits.argmax(1), strict=True):
        print(f"{network.config.id2label[label]}  {sentence}")


if __name__ == "__main__":
    main()

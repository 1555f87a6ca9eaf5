"""ONNX in and out. Its defaults, opsets and spellings stop here."""

from gq.formats.onnx.importer import import_model

"""ONNX in and out. Its defaults, opsets and spellings stop here."""

from gq.formats.onnx.exporter import export_model
from gq.formats.onnx.importer import import_model

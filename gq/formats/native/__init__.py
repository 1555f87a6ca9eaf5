"""The .gq file: a graph as JSON and its tensors, in a checksummed safetensors payload."""

from gq.formats.native.container import MAGIC
from gq.formats.native.graph import from_bytes, to_bytes

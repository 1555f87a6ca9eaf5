"""Samples in whatever form people keep them, as batches that fit a model."""

from gq.formats.datasets.batching import Batch, Dataset, count_samples, stream_batches
from gq.formats.datasets.images import NORMALIZATIONS, with_normalization

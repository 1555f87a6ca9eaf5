"""The interface for outside backends."""

from gq.op.contrib.epilogues import epilogue_patterns
from gq.op.contrib.register import get_pattern_table, partition_for, register_pattern_table
from gq.ops.regions import register_backend

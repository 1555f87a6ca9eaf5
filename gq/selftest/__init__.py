"""Checking the kernels against the reference on the machine at hand."""

from gq.selftest.checks import Check, run_selftest
from gq.selftest.machine import describe_machine

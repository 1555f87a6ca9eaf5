"""Running a model over a dataset that may be larger than memory, here or on Ray."""

from gq.jobs.running import run_dataset

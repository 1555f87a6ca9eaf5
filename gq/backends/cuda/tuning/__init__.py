"""Qualifying and timing kernels on the card that will run them.

`qualification` supervises a child process, `examiner`, which puts each candidate through a `trial`.
What they find is kept in `records`, from which `survey` picks the launches of a plan.
"""

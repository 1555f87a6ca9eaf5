"""Observers of passes, to give to `PassContext(instruments=...)`."""

from gq.ir import IRModule
from gq.passes.manager import PassInfo


def pass_instrument[Instrument: type](cls: Instrument) -> Instrument:
    """`cls` itself: any object with the methods that `PassContext` lists is an instrument."""
    return cls


class PrintBeforeAll:
    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        print(f"Before {info.name}:\n{mod}")


class PrintAfterAll:
    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        print(f"After {info.name}:\n{mod}")

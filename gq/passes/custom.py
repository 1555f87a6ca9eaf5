"""Decorators that turn a user's function or class into a pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gq.passes.manager import FunctionPass, ModulePass, Pass, PassInfo


def module_pass(
    pass_func: Any = None,
    opt_level: int = 0,
    name: str | None = None,
    required: Sequence[str | Pass] | None = None,
) -> Any:
    """Make a pass of `f(module, context)`, or of a class with such a `transform_module`."""
    decorate = _decorator(ModulePass, "transform_module", opt_level, name, required)
    return decorate(pass_func) if pass_func else decorate


def function_pass(
    pass_func: Any = None,
    opt_level: int = 0,
    name: str | None = None,
    required: Sequence[str | Pass] | None = None,
) -> Any:
    """Make a pass of `f(function, module, context)`, or of a class with `transform_function`."""
    decorate = _decorator(FunctionPass, "transform_function", opt_level, name, required)
    return decorate(pass_func) if pass_func else decorate


def _decorator(
    kind: type, method: str, level: int, name: str | None, required: Sequence[str | Pass] | None
) -> Callable[[Any], Any]:
    def decorate(definition: Any) -> Any:
        info = PassInfo(level, name or definition.__name__, tuple(required or ()))
        if not isinstance(definition, type):
            return kind(info, definition)

        class UserPass(kind):
            """Makes the user's object, and forwards its attributes."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                self._instance = definition(*args, **kwargs)
                super().__init__(info, getattr(self._instance, method))

            def __getattr__(self, attribute: str) -> Any:
                return getattr(vars(self).get("_instance"), attribute)

        return functools.wraps(definition, updated=())(UserPass)

    return decorate

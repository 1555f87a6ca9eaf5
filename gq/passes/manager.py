"""Passes, sequences of them, and the context that says which ones run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

from gq.errors import ConfigError, PassError
from gq.ir import Expr, Function, IRModule

_SCOPES: ContextVar[tuple[PassContext, ...]] = ContextVar("pass_contexts", default=())


@dataclass(frozen=True)
class PassInfo:
    """A pass's name, the lowest level at which it runs, and the passes to run before it."""

    opt_level: int
    name: str
    required: Sequence[str | Pass] = ()


class PassContext:
    """A scope that tells a `Sequential` which of its passes to run.

    Disabled beats required, which beats the level. An instrument is any object with some of the
    methods `enter_pass_ctx`, `exit_pass_ctx`, `should_run`, `run_before_pass`, `run_after_pass`.
    """

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[object] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(required_pass, str) or isinstance(disabled_pass, str):
            raise ConfigError("required_pass and disabled_pass take a list of names, not one name")
        self.opt_level = opt_level
        self.required_pass = tuple(required_pass or ())
        self.disabled_pass = tuple(disabled_pass or ())
        self.instruments = tuple(instruments or ())
        self.config = MappingProxyType(dict(config or {}))

    @staticmethod
    def current() -> PassContext:
        scopes = _SCOPES.get()
        return scopes[-1] if scopes else PassContext()

    def enables(self, info: PassInfo) -> bool:
        wanted = info.name in self.required_pass or info.opt_level <= self.opt_level
        return wanted and info.name not in self.disabled_pass

    def notify(self, event: str, *arguments: object) -> list[Any]:
        """Call the method `event` of each instrument that has it."""
        return [getattr(i, event)(*arguments) for i in self.instruments if hasattr(i, event)]

    def __enter__(self) -> PassContext:
        self.notify("enter_pass_ctx")
        _SCOPES.set((*_SCOPES.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _SCOPES.set(_SCOPES.get()[:-1])
        self.notify("exit_pass_ctx")


@dataclass(frozen=True)
class Pass:
    """A function from a module to a new one. Called directly, it runs at any level."""

    info: PassInfo

    # What a name in `PassInfo.required` stands for.
    standard: ClassVar[dict[str, Callable[[], Pass]]] = {}

    def transform(self, module: IRModule, context: PassContext) -> IRModule:
        raise NotImplementedError

    def __call__(self, mod: IRModule | Function | Expr) -> IRModule:
        return self.run(IRModule.from_expr(mod), PassContext.current())

    def run(self, module: IRModule, context: PassContext, after: Sequence[str] = ()) -> IRModule:
        """Transform `module`. `after` names the passes that made it, for the error message."""
        vetoed = not all(context.notify("should_run", module, self.info))
        if vetoed and self.info.name not in context.required_pass:
            return module
        context.notify("run_before_pass", module, self.info)
        try:
            # A copy, because a module's functions can be assigned to.
            result = self.transform(IRModule(module.functions, module.attrs), context)
        except (PassError, MemoryError):
            raise
        except Exception as error:
            history = f" (after {', '.join(after)})" if after else ""
            cause = f"{type(error).__name__}: {error}"
            raise PassError(f"pass {self.info.name} failed{history}: {cause}") from error
        context.notify("run_after_pass", result, self.info)
        return result


@dataclass(frozen=True)
class ModulePass(Pass):
    """`pass_func(module, context)` as a pass."""

    pass_func: Callable[[IRModule, PassContext], IRModule]

    def transform(self, module: IRModule, context: PassContext) -> IRModule:
        return _expect(IRModule, self.pass_func(module, context))


@dataclass(frozen=True)
class FunctionPass(Pass):
    """`pass_func(function, module, context)` on each function that no outside backend owns."""

    pass_func: Callable[[Function, IRModule, PassContext], Function]

    def transform(self, module: IRModule, context: PassContext) -> IRModule:
        changed = {
            name: _expect(Function, self.pass_func(function, module, context))
            for name, function in module.functions.items()
            if not function.attrs.get("Compiler") and not function.attrs.get("SkipOptimization")
        }
        return IRModule({**module.functions, **changed}, module.attrs)


@dataclass(frozen=True, init=False)
class Sequential(Pass):
    """Runs those of its passes that the context enables, each after its prerequisites."""

    passes: tuple[Pass, ...] = field(default=())

    def __init__(
        self,
        passes: Iterable[Pass] | None = None,
        opt_level: int = 0,
        name: str = "sequential",
        required: Sequence[str | Pass] | None = None,
    ) -> None:
        vars(self).update(
            info=PassInfo(opt_level, name, tuple(required or ())), passes=tuple(passes or ())
        )
        for entry in self.passes:
            if not isinstance(entry, Pass):
                raise ConfigError(f"{entry!r} is not a pass; write FoldConstant(), with brackets")

    def transform(self, module: IRModule, context: PassContext) -> IRModule:
        done: list[str] = []
        for entry in self.passes:
            if context.enables(entry.info):
                for step in (*map(_prerequisite, entry.info.required), entry):
                    module = step.run(module, context, done)
                    done.append(step.info.name)
        return module


def body_pass(name: str, opt_level: int, change: Callable[[Expr], Expr]) -> Pass:
    """A pass that replaces each function's body by `change(body)`."""
    return FunctionPass(PassInfo(opt_level, name), lambda f, *_: f.with_body(change(f.body)))


def _prerequisite(required: str | Pass) -> Pass:
    if isinstance(required, Pass):
        return required
    if required not in Pass.standard:
        raise ConfigError(f"there is no standard pass {required!r}; list the pass itself")
    return Pass.standard[required]()


def _expect(kind: type, result: Any) -> Any:
    if not isinstance(result, kind):
        raise TypeError(f"it must return a {kind.__name__}, not {type(result).__name__}")
    return result

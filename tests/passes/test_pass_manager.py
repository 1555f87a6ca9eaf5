import threading

import pytest

import gq
from gq import transform as T
from tests.passes.helpers import apply, conv, counts, image, weights


def biased():
    return gq.IRModule.from_expr(gq.nn.bias_add(image(), weights(4)))


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, False),
        ({"opt_level": 3}, True),
        ({"required_pass": ["CanonicalizeOps"]}, True),
        ({"opt_level": 3, "disabled_pass": ["CanonicalizeOps"]}, False),
        ({"required_pass": ["CanonicalizeOps"], "disabled_pass": ["CanonicalizeOps"]}, False),
    ],
)
def test_disabled_beats_required_which_beats_the_level(options, runs):
    with T.PassContext(**options):
        result = T.Sequential([T.Sequential([T.CanonicalizeOps()])])(biased())
    assert ("nn.bias_add" not in counts(result)) == runs


def test_a_pass_called_directly_always_runs():
    with T.PassContext(opt_level=0, disabled_pass=["CanonicalizeOps"]):
        assert "nn.bias_add" not in counts(T.CanonicalizeOps()(biased()))


def test_contexts_nest_and_belong_to_one_thread():
    seen = []
    with gq.build_config(opt_level=3):
        with T.PassContext(config={"key": 1}):
            assert T.PassContext.current().opt_level == 2
        thread = threading.Thread(target=lambda: seen.append(T.PassContext.current().opt_level))
        thread.start()
        thread.join()
        assert (T.PassContext.current().opt_level, seen) == (3, [2])


def test_prerequisites_run_first_and_instruments_see_every_pass():
    class Log(list):
        def run_before_pass(self, module, info):
            self.append(info.name)

        def should_run(self, module, info):
            return info.name != "InferType"

    @T.module_pass(opt_level=1, required=["CanonicalizeOps"])
    def mine(module, context):
        assert "nn.bias_add" not in counts(module)
        return module

    with T.PassContext(instruments=[log := Log()]):
        T.Sequential([T.InferType(), mine])(biased())
    assert log == ["sequential", "CanonicalizeOps", "mine"]


def test_a_module_can_be_printed_between_passes(capsys):
    with T.PassContext(instruments=[gq.instrument.PrintBeforeAll(), gq.instrument.PrintAfterAll()]):
        T.PrintIR("here")(module := biased())
    headings = "Before PrintIR", "PrintIR(here)", "After PrintIR"
    assert capsys.readouterr().out == "".join(f"{heading}:\n{module}\n" for heading in headings)


def test_a_failure_names_the_pass_and_those_before_it():
    broken = T.function_pass(lambda *_: 1 / 0, name="Broken")
    with pytest.raises(gq.PassError, match=r"Broken failed \(after InferType\): ZeroDivision"):
        T.Sequential([T.InferType(), broken])(biased())
    with pytest.raises(gq.PassError, match="must return a Function, not NoneType"):
        T.function_pass(lambda *_: None)(biased())
    with pytest.raises(gq.ConfigError, match="not a pass"):
        T.Sequential([T.InferType])


def test_a_module_pass_cannot_change_its_input():
    @T.module_pass(opt_level=2)
    def add_function(module, context):
        module["extra"] = module["main"]
        return module

    module = biased()
    assert list(add_function(module)) == ["main", "extra"]
    assert list(module) == ["main"]


def test_a_class_becomes_a_pass_with_a_mutator():
    @T.function_pass(opt_level=1)
    class ReluAsMaximum:
        def __init__(self, floor):
            self.floor = floor

        def transform_function(self, func, mod, ctx):
            floor = gq.const(self.floor)

            class Replace(gq.ExprMutator):
                def visit_call(self, call):
                    args = [self.visit(arg) for arg in call.args]
                    if call.op == gq.op.get("nn.relu"):
                        return gq.maximum(args[0], floor)
                    return gq.Call(self.visit(call.op), args, call.attrs, call.type_args, call.span)

            body = Replace().visit(func.body)
            return gq.Function(func.params, body, func.ret_type, func.type_params, func.attrs)

    custom = ReluAsMaximum(0.0)
    assert (custom.info.name, custom.floor) == ("ReluAsMaximum", 0.0)
    assert counts(apply(gq.nn.relu(conv(image())), custom)) == {"nn.conv2d": 1, "maximum": 1}


def test_visitors_see_each_node_once_inside_functions_too():
    class Names(gq.ExprVisitor):
        def __init__(self):
            super().__init__()
            self.names = []

        def visit_op(self, op):
            self.names.append(op.name)

    shared = conv(image())
    module = T.FuseOps()(gq.Tuple([gq.exp(shared) + shared, shared]))
    (visitor := Names()).visit(module["main"])
    assert visitor.names == ["nn.conv2d", "exp", "add"]
    gq.analysis.post_order_visit(module["main"], (nodes := []).append)
    assert len(nodes) == len(set(nodes)) and nodes[-1] is module["main"]
    assert gq.ExprMutator().visit(module["main"]) is module["main"]

import copy
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gq import ops
from gq.errors import Error, FormatError, LimitError, UnsupportedError
from gq.formats import limits
from gq.formats.models import load, save
from gq.formats.native import container, from_bytes
from gq.ir import (
    Constant,
    Function,
    GlobalVar,
    IRModule,
    Literal,
    Op,
    TensorType,
    Tuple,
    Var,
    post_order,
)


def varied_module():
    x = Var("in/put:0 é", TensorType(("batch", 2, "height", 6)))
    weight = Constant(np.arange(36, dtype=np.float32).reshape(2, 2, 3, 3).transpose(1, 0, 2, 3))
    conv = ops.Conv((2, 2), (1, 1, 1, 1))(x, weight).named('a "layer"')
    pooled = ops.Pool("max", ops.Window((1, 2), (1, 1), (0, 0, 0, 0), (1, 1)))(conv)
    flat = ops.Clip(0.0, np.inf)(ops.reshape(pooled, (x.shape[0], -1))) * 0.5
    inner = Var("inner", flat.type)
    pair = Function([inner], Tuple([inner, -inner]), attrs={"Primitive": 1, "blob": b"\0\xff"})
    ones = Constant(np.broadcast_to(np.float16(1), (1000, 1000)), "ones")
    outputs = [pair(flat)[1], GlobalVar("pair", pair.ret_type)(flat)[0], ones]
    main = Function([x], Tuple(outputs), output_names=["a", "b", "c"])
    attrs = {"nested": {"list": [1, (2.5, None)], "op": float("inf"), 3: True}}
    return IRModule({"main": main, "pair": pair}, attrs)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "a modèl.gq"
    save(varied_module(), path)
    return path


def test_a_module_comes_back_whole(original, tmp_path):
    before, after = varied_module(), load(original)
    assert after.astext(show_meta_data=True) == before.astext(show_meta_data=True)
    assert after.attrs == before.attrs
    assert after.main.output_names == ("a", "b", "c")
    nodes = [post_order(module.main.body) for module in (before, after)]
    assert list(map(type, nodes[0])) == list(map(type, nodes[1]))
    assert any(isinstance(node, Literal) for node in nodes[1])
    assert after.main.outputs[0].args[0].op is after["pair"]
    save(after, tmp_path / "again.gq")
    assert (tmp_path / "again.gq").read_bytes() == original.read_bytes()


def test_a_broadcast_constant_stays_small(original):
    assert original.stat().st_size < 5000
    assert load(original).main.outputs[2].data.strides == (0, 0)


def test_depth_is_no_limit(tmp_path):
    node = Var("x", TensorType((2,)))
    for _ in range(10_000):
        node = -node
    save(node, tmp_path / "deep.gq")
    assert len(post_order(load(tmp_path / "deep.gq").main.body)) == 10_001


def test_loading_imports_nothing_heavy(original):
    script = "import sys, gq; gq.load(sys.argv[1]); print({'onnx', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, original]).strip() == b"set()"


def test_every_cut_and_flipped_bit_is_refused(original, tmp_path):
    content, path = original.read_bytes(), tmp_path / "bad.gq"
    for position in [*range(40), *range(40, len(content), 37), len(content) - 1]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << position % 8
        for damaged in flipped, content[:position]:
            path.write_bytes(damaged)
            with pytest.raises(FormatError, match=r"bad\.gq is (damaged|cut short|empty)"):
                load(path)


def test_a_newer_version_asks_for_an_upgrade(original, tmp_path):
    payload = container.unseal(original.read_bytes(), "")
    (tmp_path / "new.gq").write_bytes(container.seal(payload, version=2))
    with pytest.raises(FormatError, match=r"version 2.*upgrade gq"):
        load(tmp_path / "new.gq")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"nn.conv"', '"nn.future"', r"no operator 'nn\.future'; upgrade"),
        ('"groups": 1', '"shards": 1', "no 'shards'; upgrade"),
        ('"a_min": 0.0', '"a_min": "0); evil("', r"Clip\.a_min cannot be"),
        ('"groups": 1', '"groups": 7', "not a valid model"),
    ],
)
def test_an_edited_graph_is_checked(original, tmp_path, old, new, message):
    graph, tensors = container.unpack(original.read_bytes(), "")
    edited = json.loads(json.dumps(graph).replace(old, new))
    (tmp_path / "edited.gq").write_bytes(container.pack(edited, tensors))
    with pytest.raises(FormatError, match=message):
        load(tmp_path / "edited.gq")


def slots(tree):
    """Each (container, key) of a JSON document."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots(tree[key])


def loads_or_is_refused(content):
    try:
        return isinstance(from_bytes(content), IRModule)
    except Error as error:
        return "\n" not in str(error)


@settings(max_examples=300)
@given(st.randoms(use_true_random=False))
def test_fuzzed_graphs_with_a_good_checksum_never_crash(original, random):
    graph, tensors = container.unpack(original.read_bytes(), "")
    places = list(slots(graph))
    donor, donated = random.choice(places)
    values = [None, -1, 0, 3, 2**70, 0.5, "", "x", [], {}, copy.deepcopy(donor[donated])]
    tree, key = random.choice(places)
    tree[key] = random.choice(values)
    assert loads_or_is_refused(container.pack(graph, tensors))


@settings(max_examples=100)
@given(st.data())
def test_fuzzed_bytes_with_a_good_checksum_never_crash(original, data):
    payload = bytearray(container.unseal(original.read_bytes(), ""))
    start = data.draw(st.integers(0, len(payload)))
    payload[start : start + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    assert loads_or_is_refused(container.seal(payload))


def test_files_of_other_kinds_are_named(tmp_path):
    (tmp_path / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    (tmp_path / "old.pt").write_bytes(pickle.dumps({}))
    (tmp_path / "empty.onnx").touch()
    with zipfile.ZipFile(tmp_path / "new.onnx", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    for name, message in {
        "lfs.onnx": "git lfs pull",
        "old.pt": r"torch\.onnx\.export",
        "new.onnx": "PyTorch checkpoint",
        "empty.onnx": "is empty",
        "absent.gq": "No such file",
        "": "is a folder",
    }.items():
        with pytest.raises(FormatError, match=message):
            load(tmp_path / name)


def test_an_operator_without_a_name_cannot_be_saved(tmp_path):
    class Mine(Op):
        def infer(self, x):
            return x

    with pytest.raises(UnsupportedError, match="Mine"):
        save(Mine()(Var("x", TensorType((1,)))), tmp_path / "mine.gq")
    assert not list(tmp_path.iterdir())


def test_limits_are_enforced(original, tmp_path, monkeypatch):
    with pytest.raises(LimitError, match="2,147,483,647 elements"):
        save(Var("x", TensorType((2**16, 2**15))), tmp_path / "huge.gq")
    monkeypatch.setattr(limits, "MAX_NODES", 5)
    with pytest.raises(LimitError, match="limit of 5"):
        load(original)

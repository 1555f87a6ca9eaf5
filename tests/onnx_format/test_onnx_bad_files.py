import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gq
from gq.errors import FormatError, LimitError
from gq.formats.onnx import export_model, import_model
from tests.onnx_format.models import assert_close, floats, parse, run_gq, run_onnxruntime

X = floats(1, 2, 5, 5)


def network():
    return parse(
        """g (float[N, 2, 5, 5] x) => (float[N, 3] y) {
            a = Conv<pads=[1, 1, 1, 1], strides=[1, 1], group=1>(x, w)
            b = MaxPool<kernel_shape=[2, 2]>(a)
            c = Resize<mode="linear">(b, , scales)
            d = Reshape(c, shape)
            y = ReduceMean<keepdims=0>(d, axes)
        }""",
        w=(3, 2, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
        shape=[0, 3, -1],
        axes=[2],
    )


@pytest.fixture
def saved(tmp_path):
    """The path of a model whose weights are in a file beside it."""
    path = tmp_path / "modèle v2" / "model.onnx"
    path.parent.mkdir()
    onnx.save(network(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def point_weights_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (e for t in model.graph.initializer for e in t.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def assert_loads(path):
    assert_close(run_gq(gq.load(path), {"x": X}), run_gq(gq.load(network()), {"x": X}), 0)


def test_external_weights_load(saved):
    assert_loads(saved)


def test_a_download_cache_of_links_loads(saved, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "0a1b"), ("weights", "2c3d")):
        (snapshot / name).symlink_to(saved.with_name(name).rename(saved.with_name(blob)))
    assert_loads(snapshot / "model.onnx")


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_weights_outside_the_folder_are_refused(saved, tmp_path, route):
    outside = saved.with_name("weights").rename(tmp_path / "weights")
    saved.with_name("link").symlink_to(outside)
    point_weights_at(saved, {"parent": "../weights", "absolute": str(outside)}.get(route, route))
    with pytest.raises(FormatError, match="outside its folder"):
        gq.load(saved)


def test_missing_and_cut_weights_are_named(saved):
    saved.with_name("weights").write_bytes(b"version https://git-lfs")
    with pytest.raises(FormatError, match=r"weights file .* cut short or a Git LFS pointer"):
        gq.load(saved)
    saved.with_name("weights").unlink()
    with pytest.raises(FormatError, match=r"weights is missing; copy it beside model\.onnx"):
        gq.load(saved)


def test_a_proto_cannot_locate_external_weights(saved):
    with pytest.raises(FormatError, match="pass the path"):
        gq.load(onnx.load(saved, load_external_data=False))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 archive/data.pkl", "torch.onnx.export"),
        (network().SerializeToString()[:200], "cut short"),
        (b"just some words", "not ONNX"),
    ],
    ids=["empty", "pointer", "checkpoint", "cut", "text"],
)
def test_other_files_get_a_remedy(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        gq.load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "node",
    ["y = Expand(x, huge)", "y = ConstantOfShape(huge)", "y = Tile(x, huge)", "y = Range(a, b, a)"],
)
def test_absurd_sizes_are_refused_at_once(node):
    model = parse(f"g (float[1, 1] x) => (float[] y) {{ {node} }}", huge=[2**30] * 2, a=1, b=2**50)
    with pytest.raises(LimitError):
        import_model(model)


def test_a_weight_that_claims_an_absurd_shape_is_refused(saved):
    model = onnx.load(saved, load_external_data=False)
    model.graph.initializer[0].dims[0] = 2**50
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match="'w'"):
        gq.load(saved)


@pytest.mark.parametrize("nodes", ["y = Add(x, nowhere)", "a = Neg(y) y = Neg(a)", "y = Conv(x)"])
def test_broken_graphs_are_refused(nodes):
    with pytest.raises(FormatError):
        import_model(parse(f"g (float[1] x) => (float[1] y) {{ {nodes} }}"))


@pytest.mark.parametrize("name", ["a/b:0 é", '"; */ #include <x>\n', "Relu", "y/Relu", "\0"])
def test_any_tensor_name_survives(name):
    model = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    module, inputs = gq.load(model), {name: np.float32([-1, 2])}
    assert_close(run_gq(module, inputs), [np.float32([0, 2])])
    if name != "\0":
        assert_close(run_onnxruntime(export_model(module), inputs), [np.float32([0, 2])])


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_loads_or_gives_one_clear_error(tmp_path, changes):
    content = bytearray(network().SerializeToString())
    for position, value in changes:
        content[position % len(content)] = value
    (tmp_path / "model.onnx").write_bytes(content)
    with contextlib.suppress(gq.Error):
        assert gq.load(tmp_path / "model.onnx").main.output_names

import json
import shutil
import subprocess
import sys
from functools import partial
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import gq
from gq.backends.devices import open_device
from gq.selftest import checks
from tests.cli.support import classifier, invoke, write_samples

MACS = 16 * 16 * 16 * 27, 16 * 16 * 16 * 144, 160


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write_samples(folder)
    int8 = gq.quantize(gq.load(folder / "model.onnx"), dataset=folder / "calibration.npz")
    gq.save(int8, folder / "model.gq")
    return folder


@pytest.fixture
def cli(originals, tmp_path, monkeypatch, capsys):
    """The command, in a fresh copy of the sample files."""
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "a fôlder"))
    return partial(invoke, capsys)


def test_quantize_then_run(cli):
    status, out, _ = cli("quantize", "model.onnx", "--calibration", "calibration.npz", "-o", "q.gq")
    assert status == 0
    assert "3 of 3 matrix layers, 100.0%" in out
    assert "SQNR of logits against float" in out
    assert cli("run", "q.gq", "images.npz", "-o", "out.npz", "--threads", 1).status == 0
    images = np.load("images.npz")["input"]
    logits = np.load("out.npz")["logits"]
    np.testing.assert_array_equal(logits, gq.build(gq.load("q.gq"), "reference")(images))
    exact = gq.build(gq.load("model.onnx"), "reference")(images)
    assert np.linalg.norm(logits - exact) < np.linalg.norm(exact) / 30


def test_a_skipped_layer_is_reported_and_counted(cli):
    printed = cli("quantize", "model.onnx", "-c", "images.npz", "-o", "q.gq", "--skip", "conv1").out
    assert "left in float: conv1" in printed
    report = json.loads(cli("inspect", "q.gq", "--json").out)
    assert report["int8_mac_fraction"] == pytest.approx(sum(MACS[1:]) / sum(MACS))
    assert [layer["int8"] for layer in report["layers"]] == [False, True, True]
    assert report["layers"][1]["weight_scale"][0] > 0
    assert not report["identical_bits"]


def test_a_model_quantized_on_photos_reads_photos(cli):
    cli("quantize", "model.onnx", "-c", "photos", "--normalize", "imagenet", "-o", "q.gq")
    cli("run", "q.gq", "photo.jpg", "-o", "out.npz")
    [logits] = np.load("out.npz")["logits"]
    assert f"sample 0: [{logits.argmax()}]" in cli("run", "q.gq", "photo.jpg").out


def test_inspect(cli):
    assert json.loads(cli("inspect", "model.onnx", "--json").out)["int8_mac_fraction"] == 0
    printed = cli("inspect", "model.gq").out
    assert all(text in printed for text in ("conv2", "uint8 x int8", "identical on every backend"))
    assert "nn.conv2d(" in cli("inspect", "model.gq", "--graph").out


def test_export_runs_in_onnxruntime(cli):
    runtime = pytest.importorskip("onnxruntime")
    assert cli("export", "model.gq", "-o", "qdq.onnx").status == 0
    inputs = dict(np.load("images.npz"))
    [theirs] = runtime.InferenceSession("qdq.onnx").run(None, inputs)
    ours = gq.build(gq.load("model.gq")).run(inputs)["logits"]
    assert np.linalg.norm(theirs - ours) < np.linalg.norm(ours) / 30


def test_compare_blames_the_guilty_layer(cli):
    model = classifier()
    weights = onnx.numpy_helper.to_array(model.graph.initializer[1])
    noisy = weights + np.random.default_rng(5).normal(0, 0.05, weights.shape).astype(np.float32)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(noisy, "w2"))
    gq.save(gq.quantize(gq.load(model), dataset="calibration.npz"), "noisy.gq")
    report = json.loads(cli("compare", "model.onnx", "noisy.gq", "images.npz", "--json").out)
    assert report["layers"][0]["name"] == "conv2"
    images = np.load("images.npz")["input"]
    exact, int8 = (gq.build(gq.load(path))(images) for path in ("model.onnx", "noisy.gq"))
    sqnr = 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(exact - int8))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(sqnr, abs=0.01)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], set()
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_reach_reports_only_escaped(cli, tmp_path):
    names = "<script>alert(1)</script>", '"><img src=x> [/bold]', "\x1b[2Jclear"
    onnx.save(classifier(names), "odd.onnx")
    cli("quantize", "odd.onnx", "-c", "images.npz", "-o", "odd.gq")
    compared = cli("compare", "odd.onnx", "odd.gq", "images.npz", "--html", tmp_path / "r.html")
    for printed in compared.out, cli("inspect", "odd.gq").out:
        assert names[1] in printed
        assert "\x1b" not in printed
    page = Page((tmp_path / "r.html").read_text("utf-8"))
    assert page.tags.count("svg") == 3
    assert names[0] in page.texts
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_bench_times_a_model(cli):
    arguments = "--batch", "1,8", "--device", "cpu", "--seconds", 0, "--plot", "roof.svg"
    timings = json.loads(cli("bench", "model.gq", *arguments, "--json").out)["timings"]
    assert [timing["batch"] for timing in timings] == [1, 8]
    for timing in timings:
        assert 0 < timing["median_ms"] <= timing["p99_ms"]
        assert timing["tops"] * timing["median_ms"] * 1e9 == pytest.approx(
            2 * sum(MACS) * timing["batch"]
        )
        assert all(launch["floor_ms"] > 0 for launch in timing["launches"])
    assert ElementTree.parse("roof.svg").findall("{*}circle")


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        ("conv2d:c=16,h=8,k=32,r=3,stride=2", 4 * 4 * 32 * 16 * 9),
        ("dense:m=3,n=24,k=64", 3 * 24 * 64),
        ("batch_matmul:b=2,m=8,n=16,k=32", 2 * 8 * 16 * 32),
    ],
)
def test_bench_times_one_layer(layer, macs):
    [timing] = gq.bench(layer, device="cpu", seconds=0).timings
    assert sum(launch.operations for launch in timing.launches) == 2 * macs


def test_the_emulator_shows_no_time(cli):
    arguments = "bench", "dense:n=24,k=64", "--device", "emulator"
    [timing] = json.loads(cli(*arguments, "--json").out)["timings"]
    assert timing["median_ms"] is timing["tops"] is timing["launches"][0]["median_ms"] is None
    assert "nothing here was measured on a GPU" in cli(*arguments).out


def test_demo(cli):
    status, out, _ = cli("demo")
    rows = {line.split()[0]: line.split() for line in out.splitlines() if "%" in line}
    assert status == 0
    assert all(float(rows[name][1].rstrip("%")) > 97 for name in ("float", "int8"))
    assert float(rows["int8"][2]) < float(rows["float"][2]) / 2


@pytest.mark.parametrize(
    "device",
    ["reference", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "emulator"))],
)
def test_selftest_passes(cli, device):
    status, out, _ = cli("selftest", "--device", device)
    assert status == 0
    assert all(text in out for text in ("CPU:", "GPU:", "CuPy:", "checks passed"))


def test_selftest_notices_one_wrong_bit(cli, monkeypatch):
    monkeypatch.setattr(checks, "CASES", {"dense": checks.CASES["dense"]})
    function = gq.load(checks.CASES["dense"]()).main
    plan_type = type(open_device("cpu").plan(checks.lower(function, {"batch": 2})))
    honest = plan_type.run

    def flipping(plan, inputs):
        [output] = honest(plan, inputs)
        output.flat[0] ^= 1
        return [output]

    monkeypatch.setattr(plan_type, "run", flipping)
    status, out, _ = cli("selftest", "--device", "cpu")
    assert status == 1
    assert "1 of 18224 values differ" in out


def test_selftest_ends_when_a_kernel_hangs():
    script = """
import time, gq.cli, gq.selftest.checks
gq.cli.checks._SECONDS_FOR_A_CHECK = 0.5
gq.selftest.checks.check = lambda *_: time.sleep(600)
gq.cli.run_command(["selftest", "--device", "reference"])"""
    result = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True)
    assert result.returncode == 1
    assert "hangs" in result.stderr
    assert "CPU:" in result.stdout


def spoil_files():
    images = np.load("images.npz")["input"]
    np.savez("renamed.npz", pixels=images)
    np.savez("nhwc.npz", input=images.transpose(0, 2, 3, 1))
    np.savez("integers.npz", input=images.astype(np.int64))
    np.savez("nan.npz", input=np.where(np.arange(10)[:, None, None, None] == 7, np.nan, images))
    for name in "model.gq", "model.onnx":
        with open(shutil.copy(name, name.replace("model", "cut")), "r+b") as file:  # noqa: PTH123
            file.truncate(999)


MISTAKES = {
    "run absent.gq images.npz": "absent.gq: No such file",
    "run cut.gq images.npz": "cut.gq is cut short",
    "run cut.onnx images.npz": "cut.onnx",
    "run model.gq absent.npz": "no file or folder absent.npz",
    "run model.gq model.onnx": "not an .npz",
    "run model.gq renamed.npz": "input 'input' is missing",
    "run model.gq nhwc.npz": "channels-last",
    "run model.gq integers.npz": "is int64",
    "run model.gq photo.jpg": "--normalize",
    "run model.gq images.npz --device tpu": "unknown device 'tpu'",
    "quantize model.onnx": "dataset",
    "quantize model.onnx -c nan.npz": "sample 7 (nan.npz): input 'input' holds NaN",
    "quantize model.onnx -c photos --mean 1,x --std 1": "--mean takes numbers",
    "quantize model.onnx -c images.npz --skip conv9": "conv9",
    "quantize model.onnx -c images.npz --set min_sqr=3": "min_sqnr",
    "export images.npz": "holds arrays, not a model",
    "export photos": "is a folder",
    "run model.gq images.npz --threads 100000": "over the limit",
    f"run model.gq {'x' * 300}": "too long",
    "run model.gq photo.jpg --normalize unit --image-size 32": "takes images of (16, 16)",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gives_one_message_and_spares_the_earlier_output(cli, command, tmp_path):
    spoil_files()
    (earlier := tmp_path / "outputs" / "earlier").parent.mkdir()
    earlier.write_text("earlier")
    status, out, err = cli(*command.split(), "-o", earlier)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert MISTAKES[command] in err
    assert [path.read_text() for path in earlier.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run model.gq images.npz -o images.npz", "is also an input"),
        ("run model.gq images.npz -o absent/out.npz", "is missing or read-only"),
        ("run model.gq images.npz -o photos", "it is a folder"),
        ("quantize model.onnx -c images.npz -o int8.onnx", "name it .gq"),
        ("run model.gq images.npz -o model.onnx", "name it .npz"),
        ("run model.gq images.npz -o out.npy", "name it .npz"),
        ("export model.onnx -o model.gq", "name it .onnx"),
        ("export model.onnx -o model.onnx", "is also an input"),
        ("compare model.gq model.onnx images.npz", "the float model comes first"),
        ("bench model.gq --batch 1,x", "--batch takes numbers"),
        ("bench model.gq --size tokens=3", "no dimension 'tokens'"),
        ("bench conv2d", "c=N h=N k=N r=N [w=N]"),
        ("bench dense:n=99999,k=99999", "limit"),
        ("bench dense:n=3", "dense takes n=N k=N [m=N]"),
    ],
)
def test_a_wrong_argument_is_named(cli, command, message):
    status, _, err = cli(*command.split())
    assert status == 1
    assert message in err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gq", "--help"]
    result = subprocess.run(command, text=True, capture_output=True, check=True)
    assert "selftest" in result.stdout
    assert not any(f" {name}\n" in result.stderr for name in ("numpy", "numba", "onnx", "rich"))

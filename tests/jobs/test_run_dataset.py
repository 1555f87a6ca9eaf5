import tracemalloc

import numpy as np
import pytest

import gq
from gq import ops
from gq.formats.datasets import Dataset
from gq.ir import Constant, Function, Tuple, dims
from gq.jobs.splitting import BatchSizer, samples_are_independent
from tests.support import var

X = var("x", ("batch", 4))
ROWS = np.random.default_rng(0).standard_normal((10, 4), np.float32)


@pytest.fixture
def run(tmp_path):
    def run(model, data, **options):
        gq.run_dataset(model, data, tmp_path / "out.npz", device="reference", **options)
        with np.load(tmp_path / "out.npz") as stored:
            return dict(stored)

    return run


@pytest.mark.parametrize("batch_size", [None, 1, 3])
@pytest.mark.parametrize("rows", [ROWS, ROWS[:0]])
def test_batches_are_joined_in_order(run, rows, batch_size):
    outputs = run(X * 2, rows, batch_size=batch_size)
    np.testing.assert_array_equal(outputs["output"], rows * 2, strict=True)


def test_a_generator_may_reuse_its_array(run):
    buffer = np.empty(4, np.float32)
    rows = (np.positive(row, out=buffer) for row in ROWS)
    np.testing.assert_array_equal(run(-X, rows)["output"], -ROWS)


def test_pixels_and_floats_may_share_a_job(run):
    model = gq.with_normalization(gq.load(var("x", ("batch", 3, 2, 4))), "imagenet", bgr=True)
    pixels = np.arange(48, dtype=np.uint8).reshape(2, 2, 4, 3)
    floats = next(Dataset(pixels, model).batches()).arrays["x"]
    np.testing.assert_array_equal(run(model, [pixels, floats])["output"], [*floats, *floats])


def test_any_name_is_a_key(run):
    names = ["file", "allow_pickle", "../up/é:0", "/root", "a b.npy", "<b>&"]
    model = Function([X], Tuple([X + i for i in range(len(names))]), output_names=names)
    outputs = run(model, ROWS)
    assert list(outputs) == names
    np.testing.assert_array_equal(outputs["/root"], ROWS + 3)


def test_a_fixed_batch_runs_any_number_of_samples(run):
    np.testing.assert_array_equal(run(-var("x", (4, 4)), ROWS)["output"], -ROWS)


def test_filler_never_reaches_a_result_of_the_whole_batch(run):
    total = ops.reduce("sum", var("x", (4, 4)), [0, 1])
    np.testing.assert_allclose(run(total, ROWS[:4])["output"], ROWS[:4].sum(), rtol=1e-6)
    assert run(total, ROWS[:8])["output"].shape[0] == 2
    with pytest.raises(gq.InputError, match="4 samples at a time, and 2 are left"):
        run(total, ROWS)


def test_outputs_of_differing_sizes_get_a_key_each(run):
    outputs = run(-var("x", ("batch", "length")), [ROWS[:2], ROWS[:1, :3]])
    assert list(outputs) == ["output/0", "output/1", "output/2"]
    np.testing.assert_array_equal(outputs["output/2"], -ROWS[0, :3])


MIXING = {
    "softmax": ops.Softmax(axis=0)(X),
    "centred": X - ops.Mean((0,))(X),
    "reversed": ops.slice_axis(X, 0, None, None, -1),
    "first row": X + ops.Gather(0)(X, Constant(np.array(0))),
    "positions": X + ops.reshape(ops.Arange(dims.as_dim("batch"), "float32")(), (-1, 1)),
    "pairs": ops.BatchMatmul()(X, X),
    "total": ops.Mean((0, 1))(X),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_samples_gets_them_all_at_once(run, name):
    expected = gq.build(MIXING[name], "reference")(ROWS)
    np.testing.assert_array_equal(run(MIXING[name], ROWS, batch_size=3)["output"], expected)


@pytest.mark.parametrize("step", [1, -1])
def test_a_gather_over_samples_is_split_only_if_each_reads_its_own(step):
    rows = ops.slice_axis(ops.Arange(dims.as_dim("batch"))(), 0, None, None, step)
    picked = ops.Gather(0)(ops.reshape(X, (-1,)), rows * 4 + 1)
    assert samples_are_independent(Function([X], picked)) == (step == 1)


def test_ordinary_models_are_split():
    ids = var("ids", ("batch", "tokens"), "int64")
    vectors = ops.Gather(0)(Constant(ROWS), ids)
    attention = ops.Softmax(axis=2)(ops.BatchMatmul()(vectors, vectors))
    function = Function([ids], attention)
    assert samples_are_independent(function)
    assert [BatchSizer(function, on_gpu=False)([(n,)]) for n in (1, 512, 9999)] == [4096, 32, 1]


def test_memory_is_flat_and_progress_is_reported(tmp_path):
    row, count, steps = np.ones(2**16, np.float32), 400, []
    np.savez(tmp_path / "in.npz", x=np.broadcast_to(row, (count, row.size)))
    tracemalloc.start()
    gq.run_dataset(
        -var("x", ("batch", row.size)),
        tmp_path / "in.npz",
        tmp_path / "out.npz",
        device="reference",
        batch_size=4,
        progress=lambda *step: steps.append(step),
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * row.nbytes / 4
    assert steps == [("Running", done, count) for done in range(0, count + 1, 4)]
    assert (np.load(tmp_path / "out.npz")["output"] == -1).all()


def test_a_late_failure_keeps_the_earlier_output(run, tmp_path):
    run(-X, ROWS)
    with pytest.raises(gq.InputError, match="sample 10: input 'x'"):
        run(X, [ROWS, ROWS[:, :3]], batch_size=2)
    assert [path.name for path in tmp_path.iterdir()] == ["out.npz"]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["output"], -ROWS)


def test_the_output_never_replaces_the_data(run, tmp_path):
    np.savez(tmp_path / "out.npz", x=ROWS)
    for data in tmp_path / "out.npz", tmp_path:
        with pytest.raises(gq.FormatError, match="is also an input"):
            run(-X, data)

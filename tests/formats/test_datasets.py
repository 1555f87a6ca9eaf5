import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gq.errors import FormatError, InputError
from gq.formats.datasets import Dataset, stream_batches
from gq.ir import Function, IRModule, TensorType, Tuple, Var

SAMPLES = np.random.default_rng(0).standard_normal((11, 3, 4, 5), np.float32)


def model_taking(dtype="float32", **shapes):
    params = [Var(name, TensorType(shape, dtype)) for name, shape in shapes.items()]
    return IRModule.from_expr(Function(params, Tuple(params)))


MODEL = model_taking(x=("batch", 3, 4, 5))


def saved(path, writer, *arrays, **named):
    writer(path, *arrays, **named)
    return path


def folder_of_files(folder):
    np.save(folder / "a.npy", SAMPLES[0])
    np.savez(folder / "b.npz", x=SAMPLES[1:6])
    (folder / "c").mkdir()
    np.save(folder / "c" / "é d.npy", SAMPLES[6:])
    (folder / "README.txt").write_text("notes")
    (folder / "._a.npy").write_text("resource fork")
    return folder


def linked_folders(folder):
    for name in "files", "links":
        (folder / name).mkdir()
    (folder / "links" / "all").symlink_to(folder_of_files(folder / "files"))
    (folder / "files" / "loop").symlink_to(folder / "links")
    return folder / "links"


FORMS = {
    "dict": lambda _: {"x": SAMPLES, "labels": np.arange(11)},
    "array": lambda _: SAMPLES,
    "float64": lambda _: SAMPLES.astype(np.float64),
    "nested lists": lambda _: {"x": SAMPLES.tolist()},
    "stack of batches": lambda _: SAMPLES[:, None],
    "lone samples": lambda _: list(SAMPLES),
    "generator": lambda _: ({"x": part} for part in np.array_split(SAMPLES, 3)),
    "labelled": lambda _: iter([[SAMPLES[:7], np.zeros(7)], ({"x": SAMPLES[7:]}, 3)]),
    "npy": lambda d: saved(d / "x.npy", np.save, SAMPLES.astype(">f4")),
    "fortran npy": lambda d: saved(d / "x.npy", np.save, np.asfortranarray(SAMPLES)),
    "fortran npz": lambda d: saved(d / "x.npz", np.savez_compressed, np.asfortranarray(SAMPLES)),
    "fortran stack": lambda d: saved(d / "x.npy", np.save, np.asfortranarray(SAMPLES[None])),
    "fortran samples": lambda d: [
        saved(d / f"{n}.npy", np.save, np.asfortranarray(x)) for n, x in enumerate(SAMPLES)
    ],
    "misnamed npz": lambda d: saved(d / "x.npz", np.savez, SAMPLES).rename(d / "x.npy"),
    "linked folders": linked_folders,
    "npz": lambda d: str(saved(d / "x.npz", np.savez, x=SAMPLES, notes=np.array([{}]))),
    "unnamed npz": lambda d: saved(d / "x.npz", np.savez_compressed, SAMPLES),
    "folder": folder_of_files,
    "dataset": lambda _: Dataset(iter(SAMPLES), MODEL),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batches_on_every_pass(form, tmp_path):
    with Dataset(FORMS[form](tmp_path), MODEL) as data:
        assert len(data) == 11
        for first, second, start in zip(data.batches(4), data.batches(4), (0, 4, 8), strict=True):
            for batch in first, second:
                np.testing.assert_array_equal(batch.arrays["x"], SAMPLES[start:][:4], strict=True)
                assert batch.arrays["x"].flags.c_contiguous
                assert batch.sizes == {"batch": batch.count}


@pytest.mark.slow
def test_a_shuffling_data_loader_gives_one_order():
    torch = pytest.importorskip("torch")
    labelled = torch.utils.data.TensorDataset(torch.from_numpy(SAMPLES), torch.arange(11))
    data = Dataset(torch.utils.data.DataLoader(labelled, batch_size=3, shuffle=True), MODEL)
    first, second = (next(data.batches(11)).arrays["x"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(np.sort(first, None), np.sort(SAMPLES, None))


@given(st.lists(st.integers(0, 11)).map(sorted), st.integers(1, 12), st.sets(st.integers(0, 10)))
def test_boundaries_do_not_depend_on_the_users_batching(cuts, size, chosen):
    batches = Dataset(np.split(SAMPLES, cuts), MODEL).batches(size, chosen)
    wanted = SAMPLES[sorted(chosen)]
    for batch, start in zip(batches, range(0, len(wanted), size), strict=True):
        np.testing.assert_array_equal(batch.arrays["x"], wanted[start : start + size])


def test_a_change_of_shape_starts_a_batch():
    model = model_taking("int64", ids=("batch", "tokens"), mask=("batch", "tokens"))
    rows = [{"ids": np.ones(n, np.int32), "mask": np.ones(n, bool)} for n in (3, 3, 5)]
    sizes = [batch.sizes for batch in Dataset(rows, model).batches()]
    assert sizes == [{"batch": 2, "tokens": 3}, {"batch": 1, "tokens": 5}]


def test_a_fixed_batch_is_filled_with_repeats():
    *_, last = Dataset(SAMPLES, model_taking(x=(4, 3, 4, 5))).batches(100)
    assert (last.count, last.filler) == (3, 1)
    np.testing.assert_array_equal(last.arrays["x"], SAMPLES[[8, 9, 10, 8]])


def test_inputs_without_a_common_batch_axis_pass_whole():
    model = model_taking(x=(2, 3), gain=())
    calls = iter([{"x": np.ones((2, 3)), "gain": 2.0}, {"x": np.ones((2, 2, 3)), "gain": [3.0, 4]}])
    batches = list(Dataset(calls, model).batches())
    assert [batch.arrays["gain"].tolist() for batch in batches] == [2, 3, 4]
    assert {batch.arrays["x"].shape for batch in batches} == {(2, 3)}


def test_a_folder_may_hold_one_file_for_each_input(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 2)))
    np.save(tmp_path / "b.npy", np.ones((3, 2)))
    [batch] = Dataset(tmp_path, model_taking(a=("n", 2), b=("n", 2))).batches()
    assert [array.sum() for array in batch.arrays.values()] == [0, 6]


def with_value(value, sample):
    spoiled = SAMPLES.astype(np.float64)
    spoiled[sample, 1, 2, 3] = value
    return np.split(spoiled, [4])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (with_value(np.nan, 6), "sample 6: input 'x' holds NaN"),
        (with_value(1e300, 2), "sample 2: input 'x' holds NaN or infinity"),
        ([], "empty"),
        (SAMPLES[:0], "empty"),
        ([SAMPLES, SAMPLES.transpose(0, 2, 3, 1)], "sample 11: input 'x' .* channels-last"),
        ({"image": SAMPLES}, r"input 'x' is missing.*\['image'\]"),
        (SAMPLES.astype(np.uint8), "input 'x' is uint8"),
        (np.array(["a"]), "not numbers"),
        ({"x": [[1], [1, 2]]}, "not an array"),
        ({"x": 1.0}, r"has shape \(\)"),
        (3, "not int"),
    ],
)
def test_a_mistake_is_named(source, message):
    with pytest.raises(InputError, match=message):
        len(Dataset(source, MODEL))


def test_integers_are_never_wrapped():
    with pytest.raises(InputError, match="do not fit"):
        len(Dataset(np.array([[2**40]]), model_taking("int32", ids=("n", 1))))


@pytest.mark.parametrize(("name", "writer"), [("x.npy", np.save), ("x.npz", np.savez)])
@pytest.mark.parametrize("kept", [0, 20, 1000])
def test_a_cut_file_is_named(tmp_path, name, writer, kept):
    path = saved(tmp_path / name, writer, SAMPLES)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(FormatError, match=f"{name} is damaged"):
        len(Dataset(path, MODEL))


def test_no_file_is_passed_over_in_silence(tmp_path, caplog):
    with caplog.at_level("INFO", "gq"):
        len(Dataset(folder_of_files(tmp_path), MODEL))
    assert "README.txt" in caplog.text
    (tmp_path / "link.npy").symlink_to("gone.npy")
    with pytest.raises(FormatError, match=r"link\.npy: No such file"):
        len(Dataset(tmp_path, MODEL))


def test_inputs_to_run_may_be_empty():
    [batch] = stream_batches(SAMPLES[:0], MODEL, lambda _: 4)
    assert batch.arrays["x"].shape == (0, 3, 4, 5)


@pytest.mark.parametrize("form", ["npz", "fortran", "generator"])
def test_memory_is_flat(form, tmp_path):
    row, count = np.ones(2**16, np.float32), 256
    source = (row for _ in range(count))
    if form != "generator":
        rows = np.ones((count, row.size), np.float32, "F" if form == "fortran" else "C")
        source = saved(tmp_path / "x.npz", np.savez, x=rows)
    tracemalloc.start()
    data = Dataset(source, model_taking(x=("n", row.size)))
    assert sum(batch.count for batch in data.batches(2)) == count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * row.nbytes / 5

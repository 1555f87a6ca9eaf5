"""What kills, full disks, damaged caches, threads and forks must leave intact."""

import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gq
from gq import cache, workloads

MODEL = gq.load(workloads.dense(n=24, k=64))
INPUT = workloads.random_inputs(MODEL.main, {"batch": 16})["x"]
EXPECTED = gq.build(MODEL, "reference")(INPUT)
SAVE = "import gq, gq.workloads as w; gq.save(w.dense(n=512, k=512), 'model.gq')"
CHECK = "from tests.deploying.test_faults import check_device; check_device({!r})"


def python(script, **options):
    root = os.pathsep.join(sys.path)
    options["env"] = os.environ | {"PYTHONPATH": root} | options.get("env", {})
    return subprocess.Popen([sys.executable, "-c", script], text=True, **options)


def check_engine(engine):
    np.testing.assert_array_equal(engine(INPUT), EXPECTED)


def check_device(device):
    check_engine(gq.build(MODEL, device))


@pytest.fixture(scope="module")
def engine():
    engine = gq.build(MODEL, "cpu", threads=2)
    check_engine(engine)
    return engine


@pytest.fixture
def old_file(tmp_path):
    gq.save(MODEL, tmp_path / "model.gq")
    return tmp_path / "model.gq"


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(gq.FormatError, match="device or pipe"):
        gq.save(MODEL, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def test_a_full_disk_leaves_the_old_file_whole(old_file):
    saver = python(SAVE, cwd=old_file.parent, preexec_fn=limit_file_size, stderr=subprocess.PIPE)
    assert "FormatError: cannot write model.gq" in saver.communicate()[1]
    assert list(old_file.parent.iterdir()) == [old_file]
    check_engine(gq.build(gq.load(old_file), "reference"))


def test_a_kill_in_the_middle_of_a_save_leaves_the_old_file_whole(old_file):
    # The kernel kills the process at the write that crosses the limit.
    script = f"import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); {SAVE}"
    assert python(script, cwd=old_file.parent, preexec_fn=limit_file_size).wait() == -signal.SIGXFSZ
    check_engine(gq.build(gq.load(old_file), "reference"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)])
def test_a_cache_survives_a_race_and_then_damage(device, tmp_path):
    env = {"GQ_CACHE_DIR": str(tmp_path)}
    racers = [python(CHECK.format(device), env=env) for _ in range(2)]
    assert [racer.wait() for racer in racers] == [0, 0]
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert entries
    for index, path in enumerate(entries):
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2] + bytes(index % 2 * len(content)))
    assert python(CHECK.format(device), env=env).wait() == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)])
def test_a_home_that_cannot_be_written_costs_only_time(device, old_file):
    # Nothing can be made under a file, even by root.
    env = {"HOME": str(old_file), "XDG_CACHE_HOME": "", "GQ_CACHE_DIR": ""}
    assert python(CHECK.format(device), env=env).wait() == 0


def test_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GQ_CACHE_DIR", str(tmp_path))
    cache.write("tuning", "entry", b"first")
    assert cache.fetch("tuning", "entry", lambda: b"second") == b"first"
    path = tmp_path / "tuning" / "entry"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert cache.fetch("tuning", "entry", lambda: b"second") == b"second"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_a_run_and_keeps_the_earlier_output(number, old_file):
    folder = old_file.parent
    (folder / "out.npz").write_text("earlier")
    np.save(folder / "in.npy", np.tile(INPUT, (20_000, 1, 1)))  # minutes of work, one at a time
    arguments = ["run", "model.gq", "in.npy", "-o", "out.npz", "--batch-size", "1"]
    script = f"""
import signal, sys, gq.cli, gq.cli.terminal
signal.signal(signal.SIGINT, signal.default_int_handler)
gq.cli.terminal._SECONDS_BETWEEN_LINES = 0
sys.argv[1:] = {arguments}
gq.cli.main()"""
    with python(script, cwd=folder, stderr=subprocess.PIPE) as job:
        next(line for line in job.stderr if "Running: 5 of" in line)
        job.send_signal(number)
        rest = job.stderr.read()
    assert job.returncode == 128 + number
    assert "Traceback" not in rest
    assert rest.count("\n") < 5000
    assert sorted(path.name for path in folder.iterdir()) == ["in.npy", "model.gq", "out.npz"]
    assert (folder / "out.npz").read_text() == "earlier"


def test_threads_share_an_engine_and_keep_their_results(engine):
    spans = [slice(start % 8, start % 8 + 1 + start % 5) for start in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda span: engine(INPUT[span]), spans))
    for span, result in zip(spans, results, strict=True):
        np.testing.assert_array_equal(result, EXPECTED[span])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_engine_works_in_a_child_process(engine, method):
    child = multiprocessing.get_context(method).Process(target=check_engine, args=(engine,))
    child.daemon = True
    child.start()
    child.join(120)
    assert child.exitcode == 0
    check_engine(engine)


def test_engines_and_models_pickle(engine):
    twin = pickle.loads(pickle.dumps(engine))
    assert twin.device == "cpu"
    check_engine(twin)
    assert pickle.loads(pickle.dumps(MODEL)).astext() == MODEL.astext()

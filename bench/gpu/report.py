"""The rows of all jobs so far, as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from bench.gpu.runner import is_finished, read_rows
from bench.gpu.settings import Row, Settings

_REHEARSAL = "**A rehearsal on the emulator. It measures no GPU, so every figure is left out.**"


def summary(settings: Settings) -> str:
    jobs = {path.stem: read_rows(path) for path in sorted(settings.folder.glob("jobs/*.jsonl"))}
    rows = [row for found in jobs.values() for row in found]
    sections = [
        _table("Machine", ["Item", "Value"], _machine(rows)),
        _table("Jobs", ["Job", "Finished", "Checks", "Failures"], _jobs(jobs)),
        _table("Failures", ["Job", "What"], _failures(jobs)),
        _table("Not timed", ["Peer"], ([text] for text in dict.fromkeys(_values(rows, "absent")))),
    ]
    timed = [
        ("Building", ["Model", "Seconds"], _builds(rows)),
        ("Models", ["Model", "Batch", "gq ms", "Samples/s", *_PEER], _networks(rows)),
        ("From and to the host", ["Model", "Batch", "Samples/s"], _from_host(rows)),
        ("A call from Python", ["Model", "Batch", "Returns, ms", "Result, ms"], _calls(rows)),
        ("Layers in all", ["Kind", "Batch", "Layers", "Geometric mean", "Worst"], _means(rows)),
        ("Layers", ["Layer", "Batch", "gq ms", "TOPS", *_PEER], _layers(rows)),
        ("Cost model", ["Layer", "Fastest", "Its pick", "Pick / fastest"], _picks(rows)),
    ]
    sections += [_table(*section, blank=settings.rehearsal) for section in timed]
    return (
        "\n\n".join(filter(None, ["# GPU suite", _REHEARSAL * settings.rehearsal, *sections]))
        + "\n"
    )


_PEER = ["Best peer", "Peer ms", "Speed-up"]


def _table(
    title: str, heading: Sequence[str], lines: Iterable[Sequence[object]], blank: bool = False
) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return "-" if blank else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        return " ".join(str(value).replace("|", "/").split())

    body = [list(map(cell, line)) for line in lines]
    text = "\n".join(f"| {' | '.join(line)} |" for line in [heading, ["---"] * len(heading), *body])
    return f"## {title}\n\n{text}" if body else ""


def _values(rows: list[Row], key: str) -> list:
    return [row[key] for row in rows if row.get(key)]


def _machine(rows: list[Row]) -> list[tuple[str, object]]:
    return [item for facts in _values(rows, "machine") for item in facts.items()]


def _jobs(jobs: dict[str, list[Row]]) -> list[list[object]]:
    return [
        [name, is_finished(rows), len(_values(rows, "check")), len(_values(rows, "failure"))]
        for name, rows in jobs.items()
    ]


def _failures(jobs: dict[str, list[Row]]) -> list[list[str]]:
    return [[name, text[:300]] for name, rows in jobs.items() for text in _values(rows, "failure")]


def _builds(rows: list[Row]) -> list[list[object]]:
    return [[row["build"], row["wall"]] for row in rows if "build" in row]


def _from_host(rows: list[Row]) -> list[list[object]]:
    return [
        [row["host"], row["batch"], row["batch"] / row["wall"]] for row in rows if "host" in row
    ]


def _calls(rows: list[Row]) -> list[list[object]]:
    calls = (row for row in rows if "call" in row)
    return [[row["call"], row["batch"], 1e3 * row["queued"], 1e3 * row["wall"]] for row in calls]


def _best_peer(row: Row) -> tuple[str, float, float] | None:
    peers = {name: seconds for name, seconds in row["seconds"].items() if name != "gq"}
    if not peers:
        return None
    name = min(peers, key=peers.__getitem__)
    return name, 1e3 * peers[name], peers[name] / row["seconds"]["gq"]


def _hardest_races(rows: list[Row], key: str) -> list[Row]:
    """For each subject and batch, the race with the fastest peer; TensorRT's stands apart."""
    races: dict[tuple[str, int, bool], list[Row]] = {}
    for row in rows:
        if key in row:
            subject = row[key], row["batch"], "TensorRT int8" in row["seconds"]
            races.setdefault(subject, []).append(row)
    return [
        min(found, key=lambda row: (_best_peer(row) or ("", float("inf")))[1])
        for _, found in sorted(races.items())
    ]


def _line(row: Row, key: str, work: float) -> list[object]:
    seconds = row["seconds"]["gq"]
    return [row[key], row["batch"], 1e3 * seconds, work / seconds, *(_best_peer(row) or "---")]


def _networks(rows: list[Row]) -> list[list[object]]:
    return [_line(row, "network", row["batch"]) for row in _hardest_races(rows, "network")]


def _layers(rows: list[Row]) -> list[list[object]]:
    return [_line(row, "layer", 2e-12 * row["macs"]) for row in _hardest_races(rows, "layer")]


def _means(rows: list[Row]) -> list[list[object]]:
    ratios: dict[tuple[str, int], list[float]] = {}
    for row in _hardest_races(rows, "layer"):
        if peer := _best_peer(row):
            ratios.setdefault((row["layer"].partition(":")[0], row["batch"]), []).append(peer[2])
    return [
        [*group, len(found), statistics.geometric_mean(found), min(found)]
        for group, found in sorted(ratios.items())
    ]


def _picks(rows: list[Row]) -> list[list[object]]:
    """Candidates come in the cost model's order, so the first is its pick."""
    times: dict[str, dict[str, float]] = {}
    for row in rows:
        if "candidate" in row and not row["failure"]:
            times.setdefault(row["candidate"]["layer"], {})[row["check"]] = row["candidate"]["time"]
    lines: list[list[object]] = []
    for layer, found in times.items():
        fastest, pick = min(found, key=found.__getitem__), next(iter(found))
        lines.append([layer, fastest, pick, found[pick] / found[fastest]])
    return lines

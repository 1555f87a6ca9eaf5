"""Check gq on a real GPU, and time it beside its peers. It needs no install and no network.

    python bench/gpu_suite.py OUT_DIR [--stages STAGE ...] [--models NAME ...] [--rehearse]

Each job runs in a process of its own and writes its rows to OUT_DIR/jobs as it goes. A stage stops
after `--minutes`; the same command again takes up the jobs that are left. OUT_DIR/summary.md holds
the results so far. `--rehearse` runs everything on the emulator at small sizes.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    sys.path[0] = str(ROOT)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    from bench.gpu import report, runner, stages
    from bench.gpu.settings import MODELS, TINY, Settings

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="OUT_DIR")
    parser.add_argument("--stages", nargs="+", choices=stages.STAGES, default=list(stages.STAGES))
    parser.add_argument("--models", nargs="+", choices=[*MODELS, TINY])
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument(
        "--model-folder", type=Path, help="of NAME/model.gq; default OUT_DIR/models"
    )
    parser.add_argument("--minutes", type=float, default=9, help="the limit of each stage")
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="how many get ready at a time"
    )
    parser.add_argument("--again", action="store_true", help="repeat finished jobs too")
    parser.add_argument(
        "--no-autotune", action="store_true", help="torch.compile in its quicker, default mode"
    )
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    settings = Settings(
        folder=options.folder.resolve(),
        model_folder=(options.model_folder or options.folder / "models").resolve(),
        models=options.models or ([TINY] if options.rehearse else MODELS),
        batches=options.batches or ([2] if options.rehearse else [1, 8, 128]),
        rehearsal=options.rehearse,
        autotune=not options.no_autotune,
    )
    succeeded = True
    for name in options.stages:
        jobs = stages.STAGES[name](settings)
        succeeded &= runner.run_stage(
            name, jobs, settings, 60 * options.minutes, options.again, options.jobs
        )
        (settings.folder / "summary.md").write_text(report.summary(settings))
    print(report.summary(settings))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())

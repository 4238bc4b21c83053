"""What `calitune plan --apply` and its run reach, in budgets counted in an expert's own loops.

A loop is the time of `peer.py tuned` as it is: three epochs of ResNet-18 at 64 px.
"""

from contextlib import suppress
from pathlib import Path

from benchmarks.harness import AS_INIT_WRITES, Options, peer, show
from calitune.core.errors import CalituneError
from calitune.network.hub import fetch_weights
from calitune.planning.race import CANDIDATES


def on_table(scratch: Path, options: Options) -> None:
    for backbone in CANDIDATES:  # or the first plan would spend its time on downloads
        with suppress(CalituneError):  # the plan names one that is missing
            fetch_weights(backbone)
    _, loop = peer("tuned", options.unit, "--flips", "mirror")
    print(f"  a loop takes {loop:.0f} s")
    for loops in options.loops:
        project = options.project(scratch / str(loops), *AS_INIT_WRITES)
        planning = project.run("calitune", "plan", "--minutes", loops * loop / 60, "--apply")
        running = project.run("dvc", "repro")
        print(planning.stderr, planning.stdout, sep="")
        detail = (
            f"{planning.seconds:.0f} s of planning and {running.seconds:.0f} s of running gave "
            f"{project.held_out()['accuracy']:.2%}"
        )
        spent = (planning.seconds + running.seconds) / (loops * loop)
        show(f"time spent, of {loops:g} loops", spent, detail, most=1.15)

"""What `calitune plan --apply` and its run reach, in budgets counted in an expert's own loops.

A loop is the time of `peer.py tuned` as it is: three epochs of ResNet-18 at 64 px.
"""

from pathlib import Path

from benchmarks.harness import Options, peer, show


def on_table(scratch: Path, options: Options) -> None:
    _, loop = peer("tuned", options.unit, "--flips", "mirror")
    print(f"  a loop takes {loop:.0f} s")
    for loops in options.loops:
        project = options.project(scratch / str(loops), as_user=True)
        planning = project.run("calitune", "plan", "--minutes", loops * loop / 60, "--apply")
        running = project.run("dvc", "repro")
        print(planning.stderr, planning.stdout, sep="")
        detail = (
            f"{planning.seconds:.0f} s of planning and {running.seconds:.0f} s of running gave "
            f"{project.held_out()['accuracy']:.2%}"
        )
        spent = (planning.seconds + running.seconds) / (loops * loop)
        show(f"time spent, of {loops:g} loops", spent, detail, most=1.15)

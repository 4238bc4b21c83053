"""A command replaces only what calitune wrote, unchanged, and git takes none of its outputs."""

import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from calitune.core.errors import CalituneError
from calitune.core.files import atomic, scratch_folder
from calitune.core.user_files import new_folder, output_file

ROOT = Path(__file__).parents[2]


def write(path, text):
    with output_file(path) as scratch:
        scratch.write_text(text)


@pytest.fixture
def ours(tmp_path):
    write(tmp_path / "out.csv", "first")
    return tmp_path / "out.csv"


def test_our_own_file_is_replaced_and_keeps_its_permissions(ours):
    ours.chmod(0o600)
    write(ours, "second")
    assert (ours.read_text(), stat.S_IMODE(ours.stat().st_mode)) == ("second", 0o600)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("first, and a reviewer's column"), "was changed after"),
        (lambda path: path.with_name(".out.csv.calitune").unlink(), "not known to be"),
        (lambda path: path.chmod(0o444), "read-only"),
    ],
)
@pytest.mark.parametrize("meanwhile", [False, True])
def test_any_other_file_is_kept_even_if_it_changed_during_the_run(ours, spoil, message, meanwhile):
    if not meanwhile:
        spoil(ours)
    with pytest.raises(CalituneError, match=message), output_file(ours) as scratch:
        assert meanwhile, "the refusal must come before the work"
        scratch.write_text("second")
        spoil(ours)
    assert ours.read_text().startswith("first")


def test_a_run_that_writes_nothing_replaces_nothing_and_makes_no_folder(ours):
    before = sorted(ours.parent.iterdir())
    with output_file(ours), output_file(ours.parent / "new/report.html"):
        pass
    assert (ours.read_text(), sorted(ours.parent.iterdir())) == ("first", before)


def test_two_runs_with_one_output_each_write_their_own_rows(ours):
    with output_file(ours) as first:
        first.write_text("the first run's")
        write(ours, "the second run's")
        assert ours.read_text() == "the second run's"
    assert ours.read_text() == "the first run's"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_scratch_files_go_at_sigterm_and_after_a_kill_with_the_next_run(tmp_path, ending):
    program = (
        "import pathlib, sys\n"
        "from calitune.core.files import scratch_folder\n"
        "from calitune.core.startup import begin_process\n"
        "begin_process()\n"
        "with scratch_folder(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'pixels').touch(); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        with scratch_folder(tmp_path):  # leaves a living run's files alone
            assert len(list(tmp_path.rglob("pixels"))) == 1
        process.send_signal(ending)
        process.wait()
    assert bool(list(tmp_path.iterdir())) == (ending == signal.SIGKILL)
    with atomic(tmp_path / "nothing"):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["batch.json", "a folder/[odd] *name ", "#1", "!x"])
def test_git_takes_no_output_and_still_takes_the_users_files(tmp_path, name):
    def git(*words):
        return subprocess.run(["git", *words], cwd=tmp_path, capture_output=True, text=True).stdout

    git("init")
    write(tmp_path / name, "pictures")
    with new_folder(tmp_path / "maps") as folder:
        (folder / "1").touch()
    (tmp_path / "maps").rename(tmp_path / "moved")
    (tmp_path / "notes").touch()
    git("add", ".")
    assert git("ls-files") == "notes\n"

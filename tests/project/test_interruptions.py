"""An `init` or an `upgrade` that is cut off ends, when run again, as an unbroken one does."""

import itertools
import json
import shutil

import pytest

from calitune import CalituneError
from calitune.core import git
from calitune.core.fingerprints import text_digest
from calitune.project import init, pin, upgrade
from calitune.project.init import create_project
from calitune.project.upgrade import upgrade_project

pytestmark = pytest.mark.slow

STRIDES = [16, pytest.param(1, marks=pytest.mark.slow)]


@pytest.fixture
def is_cut_off(monkeypatch):
    """Call `command`, as if Ctrl-C came before its write or git command of that number."""

    def is_cut_off(step, command, *arguments):
        steps = itertools.count()

        def counted(function):
            def call(*arguments):
                if next(steps) == step:
                    raise KeyboardInterrupt
                return function(*arguments)

            return call

        with monkeypatch.context() as patch:
            for module, name in ((init, "write_text"), (upgrade, "write_text"), (git, "run")):
                patch.setattr(module, name, counted(getattr(module, name)))
            try:
                command(*arguments)
            except KeyboardInterrupt:
                return True
        return False

    return is_cut_off


def staged(run, folder):
    assert run(folder, "git", "ls-files", "--modified", "--others", "--exclude-standard") == ""
    return run(folder, "git", "ls-files", "--stage")


@pytest.fixture
def old(run, project):
    """As an earlier release would have left it, with a launcher of the user's."""
    pipeline = (project / "dvc.yaml").read_text().replace("calitune.stage ", "stages.")
    digests = {"stages/probe.py": text_digest(b"old"), "stages/audit.py": text_digest(b"old")}
    texts = {
        "dvc.yaml": pipeline.replace("python -m stages.fine", "torchrun -m stages.fine"),
        "dvc.lock": "schema: '2.0'\nstages:\n  audit: {cmd: old}\n  report: {cmd: old}\n",
        "params.yaml": (project / "params.yaml").read_text().replace("  bins:", "  # bins:"),
        "stages/generated.json": json.dumps({"calitune": "0.3.0", "digests": digests}),
        "stages/audit.py": "edited",
        **dict.fromkeys(["stages/probe.py", "pins/core", ".gitignore", pin.VERSION_PIN], "old"),
        ".dvc/config": "",
    }
    for name, text in texts.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    run(project, "git", "rm", pin.TRAINING_PIN, ".dvcignore")
    run(project, "git", "add", ".")
    run(project, "git", "commit", "-m", "An earlier release")
    return project


@pytest.mark.parametrize("stride", STRIDES)
def test_an_upgrade_that_is_cut_off_at_any_step_is_finished_by_another(
    run, old, is_cut_off, tmp_path, stride
):
    unbroken = shutil.copytree(old, tmp_path / "unbroken")
    assert len(upgrade_project(unbroken).changes) == 12
    for step in itertools.count(stride - 1, stride):
        folder = shutil.copytree(old, tmp_path / str(step))
        if not is_cut_off(step, upgrade_project, folder):
            break
        upgrade_project(folder)
        assert staged(run, folder) == staged(run, unbroken), step
    assert step > 15


def test_an_upgrade_that_git_could_not_stage_is_staged_by_another(run, old):
    (old / ".git/index.lock").touch()
    with pytest.raises(CalituneError, match=r"index\.lock"):
        upgrade_project(old)
    (old / ".git/index.lock").unlink()
    assert len(upgrade_project(old).changes) == 12 and "edited-scripts/audit.py" in staged(run, old)
    assert upgrade_project(old).changes == []


def test_upgrade_stages_none_of_the_users_own_edits(run, project):
    for name in ("params.yaml", "dvc.yaml", ".gitignore", ".github/review.py"):
        (project / name).write_text((project / name).read_text() + "# mine\n")
    assert upgrade_project(project).changes == []
    assert run(project, "git", "diff", "--staged") == ""


@pytest.mark.parametrize("stride", STRIDES)
def test_an_init_that_is_cut_off_at_any_step_is_finished_by_another(
    run, _project, write_pictures, is_cut_off, tmp_path, stride
):
    for step in itertools.count(stride - 1, stride):
        folder = tmp_path / str(step) / _project.name  # which its README.md has
        arguments = (folder, write_pictures(folder / "data/images"), None, [])
        if not is_cut_off(step, create_project, *arguments):
            break
        [note] = create_project(*arguments)
        assert note.startswith("data.image_size is ")
        assert staged(run, folder) == staged(run, _project), step
        assert run(folder, "git", "status", "--porcelain") == ""
    assert step > 15


def test_init_says_what_to_do_where_it_cannot_finish(run, write_pictures, is_cut_off, tmp_path):
    folder, images = tmp_path / "project", write_pictures(tmp_path / "images")
    (folder / ".git/hooks").mkdir(parents=True)  # as far as a killed `git init` got
    assert is_cut_off(11, create_project, folder, images, None, [])
    with pytest.raises(CalituneError, match=r"did not finish, .* params\.yaml\. Repeat .* move"):
        create_project(folder, images, None, ["seed=1"])
    (folder / "params.yaml").unlink()
    create_project(folder, images, None, ["seed=1"])
    assert ".github/review.py" in staged(run, folder)
    with pytest.raises(CalituneError, match="project already"):
        create_project(folder, images, None, ["seed=1"])

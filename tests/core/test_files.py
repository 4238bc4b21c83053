import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from calitune.core.errors import CalituneError, plain_errors, reason
from calitune.core.files import atomic, write_json


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, fault):
    target = tmp_path / "result.txt"
    target.write_text("old")
    with pytest.raises(fault), atomic(target) as scratch:
        scratch.write_text("half")
        raise fault
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("result.txt", "old")]


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with atomic(tmp_path / "model") as scratch:
            scratch.mkdir()
            (scratch / name).touch()
    assert [p.name for p in tmp_path.rglob("*")] == ["model", "second"]


def test_json_keeps_six_decimals_and_refuses_nan(tmp_path):
    write_json(tmp_path / "a.json", {"x": [1 / 3]})
    with pytest.raises(ValueError):
        write_json(tmp_path / "a.json", {"x": float("nan")})
    assert json.loads((tmp_path / "a.json").read_text()) == {"x": [0.333333]}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always-full device")
def test_a_full_disk_gives_a_short_message():
    with pytest.raises(SystemExit, match="disk is full"), plain_errors():
        Path("/dev/full").write_bytes(b"weights")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_memory_that_runs_out_is_said_and_blames_no_file(library):
    allocate = import_module(library).empty
    with pytest.raises(SystemExit, match="memory ran out"), plain_errors():
        allocate(2**55)
    with pytest.raises(SystemExit, match="memory ran out"), plain_errors():
        try:
            allocate(2**55)
        except Exception as error:
            raise CalituneError(f"a.png is damaged: {reason(error)}") from None


def test_ctrl_c_gives_a_short_message(capsys):
    with pytest.raises(SystemExit, match="130"), plain_errors():
        raise KeyboardInterrupt
    assert "Interrupted" in capsys.readouterr().err


def test_ctrl_c_while_a_stage_imports_gives_no_traceback():
    program = (
        "import runpy, sys\n"
        "class Interrupting:\n"
        "    def find_spec(name, *_):\n"
        "        if name in ('numpy', 'pandas', 'pydantic', 'torch'): raise KeyboardInterrupt\n"
        "sys.meta_path.insert(0, Interrupting)\n"
        "runpy.run_module('calitune.stage', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "probe"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 130
    assert done.stderr.strip() == "Interrupted. Nothing half-written was kept."

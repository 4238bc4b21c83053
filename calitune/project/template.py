"""What calitune writes into a project, derived from its own dvc.yaml, params.yaml and stages/."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.project import installed
from calitune.project.documents import Document, Remark
from calitune.project.pin import GENERATED

PIPELINE = "dvc.yaml"
CORRECTIONS = paths.CORRECTIONS.as_posix()
# These are only a start, so the user's own version of one wins.
COURTESIES = (CORRECTIONS, ".gitattributes", "stages/.gitignore", "weights/README.md")
REVIEW = (".github/review.py", ".github/workflows/review.yml")
_HEADING = (
    "# Each stage depends on calitune-version.txt, which stands for calitune's code.",
    "# `calitune upgrade` keeps the stages, dependencies and comments that you add.",
)
_FIRST_RELEASE = Path(__file__).with_name("generated-0.1.0.json")


class Generated(BaseModel, frozen=True):
    """What a release wrote. Whatever differs from it later is the user's work."""

    calitune: str  # as in the pin
    digests: dict[str, str]  # of the scripts, courtesies and review files
    parameters: list[str]
    pipeline: list[str]  # the lines of dvc.yaml

    @classmethod
    def now(cls) -> "Generated":
        files = scripts() | extras()
        return cls(
            calitune=installed.identity(),
            digests={name: installed.digest(text.encode()) for name, text in files.items()},
            parameters=parameter_names(parameters()),
            pipeline=pipeline().text().splitlines(),
        )

    @classmethod
    def in_project(cls, folder: Path) -> "Generated":
        """0.1.0 kept no such record, so the package holds what it would have been."""
        path = folder / GENERATED if (folder / GENERATED).exists() else _FIRST_RELEASE
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise CalituneError(f"{GENERATED} is damaged. Restore it from git.") from None

    def files(self) -> dict[str, str]:
        """The pin and this record, by name."""
        return {
            paths.VERSION_PIN.as_posix(): self.calitune + "\n",
            GENERATED.as_posix(): self.model_dump_json(indent=2) + "\n",
        }


def scripts() -> dict[str, str]:
    found = sorted(installed.TEMPLATE.glob("stages/[!.]*.py"))
    names = [f"stages/{script.name}" for script in found if script.stem != "example"]
    return {name: _read(name) for name in names}


def extras() -> dict[str, str]:
    files = {name: _read(name) for name in (*COURTESIES, *REVIEW)}
    # In a checkout, the rows below the header correct that checkout's own images.
    return files | {CORRECTIONS: files[CORRECTIONS].splitlines()[0] + "\n"}


def parameters() -> Document:
    return Document.parse(_read(paths.PARAMS), paths.PARAMS)


def parameter_names(document: Document) -> list[str]:
    """Such as seed and data.source, in the file's order."""
    names = []
    for key, value in document.values.items():
        names += [f"{key}.{name}" for name in value] if isinstance(value, dict) else [key]
    return names


def pipeline() -> Document:
    """A project has no calitune/ folder, so its stages depend on the pin instead."""
    document = Document.parse(_read(PIPELINE), PIPELINE)
    del document.values["stages"]["example"]
    for entry in document.values["stages"].values():
        stage = entry.get("do", entry)
        own = [dep for dep in stage["deps"] if not dep.startswith("calitune/")]
        stage["deps"] = [*own, paths.VERSION_PIN.as_posix()]
    first_stage = next(iter(document.values["stages"]))
    top = {("stages",): Remark(_HEADING), ("stages", first_stage): Remark()}
    return replace(document, remarks={**document.remarks, **top})


def _read(name: str | Path) -> str:
    return (installed.TEMPLATE / name).read_text(encoding="utf-8")

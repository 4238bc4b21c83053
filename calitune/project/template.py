"""What calitune writes into a project, derived from its own dvc.yaml, params.yaml and stages/."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.dataset.sources.unlabelled import readme
from calitune.project import pin
from calitune.project.documents import Document, Remark
from calitune.project.pin import GENERATED, PIPELINE, VERSION_PIN

PARAMS = paths.PARAMS.as_posix()
CORRECTIONS = paths.CORRECTIONS.as_posix()
# These are only a start, so the user's own version of one wins.
COURTESIES = (CORRECTIONS, ".gitattributes", "stages/.gitignore", "weights/README.md")
REVIEW = (".github/review.py", ".github/workflows/review.yml")
_HEADING = (
    "# Each stage lists its data, then its script and the pins that stand for calitune's code.",
    "# No stage that trains, fits or chooses depends on a held-out file.",
    "# `calitune upgrade` keeps the stages, dependencies and comments that you add.",
)
_FIRST_RELEASE = Path(__file__).with_name("generated-0.1.0.json")


class Generated(BaseModel, frozen=True):
    """What a release wrote. Whatever differs from it later is the user's work."""

    calitune: str  # as in calitune-version.txt
    pins: dict[str, str] = {}  # 0.1.0 and 0.2.0 recorded none
    digests: dict[str, str]  # of the scripts, courtesies and review files
    parameters: list[str]
    pipeline: list[str]  # the lines of dvc.yaml

    @classmethod
    def now(cls) -> "Generated":
        files, pins = scripts() | extras(), pin.pins()
        return cls(
            calitune=pins[VERSION_PIN],
            pins=pins,
            digests={name: pin.digest(text.encode()) for name, text in files.items()},
            parameters=parameter_names(parameters()),
            pipeline=pipeline().text().splitlines(),
        )

    @classmethod
    def parse(cls, text: str) -> "Generated":
        """0.1.0 kept no such record, so the package holds what it would have been."""
        try:
            return cls.model_validate_json(text or _FIRST_RELEASE.read_bytes())
        except ValidationError:
            raise CalituneError(f"{GENERATED} is damaged. Restore it from git.") from None

    def files(self) -> dict[str, str]:
        """The pins and then this record, by name."""
        texts = self.pins | {GENERATED: self.model_dump_json(indent=2)}
        return {name: text + "\n" for name, text in texts.items()}


def scripts() -> dict[str, str]:
    found = sorted(pin.TEMPLATE.glob("stages/[!.]*.py"))
    names = [f"stages/{script.name}" for script in found if script.stem != "example"]
    return {name: _read(name) for name in names}


def extras() -> dict[str, str]:
    files = {name: _read(name) for name in (*COURTESIES, *REVIEW)}
    # In a checkout, the rows below the header correct that checkout's own images.
    header = files[CORRECTIONS].splitlines()[0] + "\n"
    return files | {CORRECTIONS: header, paths.UNLABELLED_README.as_posix(): readme()}


def parameters() -> Document:
    return Document.parse(_read(PARAMS), PARAMS)


def parameter_names(document: Document) -> list[str]:
    """Such as seed and data.source, in the file's order."""
    names = []
    for key, value in document.values.items():
        names += [f"{key}.{name}" for name in value] if isinstance(value, dict) else [key]
    return names


def pipeline() -> Document:
    """Our dvc.yaml without the example, and with a pin in place of each folder of code."""
    ours = Document.parse(_read(PIPELINE), PIPELINE)
    stages = ours.values["stages"]
    del stages["example"]
    for stage in stages.values():
        dependencies = stage.get("do", stage)["deps"]
        dependencies[:] = [pin.pin_of(name) for name in dependencies]
    remarks = {tuple(map(pin.pin_of, place)): remark for place, remark in ours.remarks.items()}
    first = ("stages", next(iter(stages)))
    top = {("stages",): Remark(_HEADING), first: Remark(remarks[first].comments())}
    return replace(ours, remarks=remarks | top)


def _read(name: str) -> str:
    return (pin.TEMPLATE / name).read_text(encoding="utf-8")

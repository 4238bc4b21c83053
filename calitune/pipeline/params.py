"""All sections of params.yaml together: reading the file, and errors that name a key."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from calitune.core.errors import CalituneError
from calitune.core.params import Section, Seed, dotted, with_values
from calitune.dataset.params import DataParams
from calitune.decisions.params import DecisionParams
from calitune.evaluation.params import CalibrationParams
from calitune.finetune.params import FinetuneParams
from calitune.network.params import ModelParams

REMOTE = "remote://"
# A value such as | or a comma, which YAML would take for its own syntax.
SIGNS = re.compile(r"""[^\w'"\[\]{}~]+""")


class Params(Section):
    seed: Seed = 0
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    finetune: FinetuneParams = FinetuneParams()
    calibration: CalibrationParams = CalibrationParams()
    decision: DecisionParams = DecisionParams()


def parse_params(values: object) -> Params:
    try:
        return Params.model_validate(values)
    except ValidationError as error:
        faults = dict.fromkeys(_explain(fault["loc"], fault["input"]) for fault in error.errors())
        raise CalituneError("bad parameters:\n  " + "\n  ".join(faults)) from None


def _explain(location: tuple[int | str, ...], value: object) -> str:
    section: Any = Params
    key = ""
    for name in map(str, location):
        key = f"{key}.{name}".lstrip(".")
        if name not in section.model_fields:
            close = get_close_matches(name.lower(), section.model_fields, n=1)
            guess = f" Did you mean {close[0]}?" if close else ""
            known = ", ".join(section.model_fields)
            return f"{key} is not a parameter.{guess} The keys there are: {known}."
        field = section.model_fields[name]
        if not isinstance(field.default, Section):
            accepts = field.description or "one of " + ", ".join(get_args(field.annotation))
            return f"{key} is {value!r}; it accepts {accepts}."
        section = field.annotation
    return f"{key or 'the file'} must hold the keys {', '.join(section.model_fields)}."


class _Values(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """In a mapping with a `<<` key, the library would keep the last of two equal keys."""
        if node.merge:
            return  # flattened before, as the source of another `<<`
        names = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in names[:number]:
                problem = f"found duplicate key {key.value!r}"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        super().flatten_mapping(node)


# A class or folder named 2024-01-01, or a separator of =, is text.
for _kind in ("timestamp", "value"):
    _Values.add_constructor(f"tag:yaml.org,2002:{_kind}", SafeConstructor.construct_yaml_str)


def read_yaml(content: bytes | str) -> Any:
    """Values as DVC reads them, by YAML 1.2. In YAML 1.1, `1e-05` is text and `no` is false."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Values
    try:
        return reader.load(content)
    except MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}.") from None
    except YAMLError as error:
        raise ValueError(str(error)) from None


def load_params(path: Path, overrides: Sequence[str] = (), needs_images: bool = False) -> Params:
    """The parameters, with each remote://NAME replaced by its folder."""
    try:
        values = read_yaml(path.read_bytes())
    except FileNotFoundError:
        raise CalituneError(f"there is no {path} here: run this in a project's folder.") from None
    except ValueError as error:
        raise CalituneError(f"{path} is not valid YAML: {error}") from None
    params = parse_params(apply_overrides(own_sections(values), overrides))
    given = {"source": params.data.source, "unlabelled": params.data.unlabelled}
    places = {key: _resolved(place, path.parent, needs_images) for key, place in given.items()}
    return params.model_copy(update={"data": params.data.model_copy(update=places)})


def own_sections(values: Any) -> Any:
    """Without the sections for the user's own stages. A near miss of ours stays, to be refused."""
    if not isinstance(values, dict):
        return values
    keys = {key.rpartition(".")[2] for key in dotted(Params().model_dump())}

    def is_ours(name: str) -> bool:
        is_close = get_close_matches(
            name.lower().partition(".")[0], Params.model_fields, cutoff=0.75
        )
        return bool(is_close) or (name in keys and not isinstance(values[name], dict))

    return {name: value for name, value in values.items() if is_ours(str(name))}


def _resolved(place: str | None, project: Path, must_exist: bool) -> str | None:
    """A path for DVC's remote://NAME/PATH, whose folder each clone can set for itself."""
    if not place or not place.startswith(REMOTE):
        return place
    from dvc.config import Config  # an install for serving has no DVC

    name, _, below = place.removeprefix(REMOTE).partition("/")
    url = Config(str((project / ".dvc").resolve()))["remote"].get(name.lower(), {}).get("url")
    if not url:
        raise CalituneError(f"{place} names no remote. Run `dvc remote add --local {name} FOLDER`.")
    if must_exist and not Path(url).exists():
        raise CalituneError(
            f"{place} is {url}, which does not exist here. Say where your copy is: "
            f"dvc remote modify --local {name} url FOLDER"
        )
    return Path(url, below).as_posix()


def apply_overrides(values: Any, overrides: Sequence[str]) -> Any:
    """A copy of `values` with each `section.key=value` set. The schema judges the keys later."""
    for override in overrides:
        key, equals, text = override.partition("=")
        refusal = CalituneError(f"-S takes KEY=VALUE, such as finetune.epochs=3, not {override}.")
        if not equals:
            raise refusal
        try:
            values = with_values(values, {key: text if SIGNS.fullmatch(text) else read_yaml(text)})
        except ValueError:
            raise refusal from None
    return values

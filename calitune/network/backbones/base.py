"""What the rest of calitune needs from a backbone: features, preprocessing and ordered parts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from torch import Tensor, nn

from calitune.core.card import BackboneSpec
from calitune.core.errors import CalituneError, reason
from calitune.core.shape import Shape
from calitune.network.params import ModelParams

Groups = list[list[str]]  # names of parameters, from the stem up


class NotFetched(CalituneError):
    """A download failed."""


class Backbone(nn.Module):
    """Maps normalised images (N, 3, H, W) to features (N, D)."""

    net: nn.Module

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec

    @classmethod
    def create(cls, params: ModelParams, size: Shape) -> "Backbone":
        raise NotImplementedError

    @classmethod
    def own_size(cls, params: ModelParams) -> int | None:
        """The side of the images that it was made for, where its library tells."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def groups(self, coarse: bool) -> Groups:
        """The stem, then each block, or each run of blocks when `coarse`.

        torchvision and transformers state their structure in the module tree: repeated blocks
        are the members of a Sequential or ModuleList. What lies between two blocks, or after
        the last, goes with the block before it.
        """
        blocks = _repeated_blocks(self.net)
        if not blocks:
            return _groups_without_blocks(self.net, coarse)
        if coarse:
            runs = list(dict.fromkeys(block.rpartition(".")[0] for block in blocks))
            blocks = runs if len(runs) > 1 else blocks
        groups: Groups = [[]]
        current = None
        for name, _ in self.net.named_parameters():
            block = next((b for b in blocks if name.startswith(f"{b}.")), current)
            if block != current:
                groups.append([])
                current = block
            groups[-1].append(name)
        return [group for group in groups if group]


def _repeated_blocks(net: nn.Module) -> list[str]:
    """The blocks' names, without embeddings or downsampling such as Swin's patch merging."""
    blocks = [block for block in _blocks(net) if "embed" not in block]
    runs = {block.rpartition(".")[0] for block in blocks}
    outer = {run.rpartition(".")[0] for run in runs}
    return [block for block in blocks if block.rpartition(".")[0] not in outer]


def _groups_without_blocks(net: nn.Module, coarse: bool) -> Groups:
    """Groups for a net with no blocks, such as VGG: per convolution, or per pooling if coarse."""
    groups: Groups = [[]]
    after_pooling = False
    for name, module in net.named_modules():
        if isinstance(module, nn.Conv2d) and name.startswith("features."):
            if groups[-1] and (after_pooling or not coarse):
                groups.append([])
            after_pooling = False
        after_pooling |= isinstance(module, nn.MaxPool2d)
        groups[-1] += [key for key, _ in module.named_parameters(name, recurse=False)]
    return groups


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    lists = nn.Sequential | nn.ModuleList
    for name, child in module.named_children():
        composite = any(True for part in child.children() for _ in part.parameters())
        if isinstance(module, lists) and composite and not isinstance(child, lists):
            yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def whole_patches(size: Shape, patch: int | None) -> Shape:
    return Shape(*(max(1, round(side / patch)) * patch for side in size)) if patch else size


def unknown_name(name: str, known: Iterable[str]) -> CalituneError:
    return CalituneError(f"model.backbone is {name}, which is not known.{_matches(name, known)}")


def _matches(name: str, known: Iterable[str]) -> str:
    library, _, model = name.partition(":")
    close = get_close_matches(model.lower(), set(known))
    if not close or model in close:
        return ""
    return " Close matches: " + ", ".join(f"{library}:{match}" for match in close) + "."


@contextmanager
def fetching(name: str, revision: str | None = None, similar: Iterable[str] = ()) -> Iterator[None]:
    try:
        yield
    except CalituneError:
        raise
    except Exception as error:  # each hub client has errors of its own
        pinned = "" if revision in (None, "main") else f" at model.revision {revision}"
        raise NotFetched(
            f"model.backbone: {name}{pinned} could not be fetched ({reason(error)})."
            f"{_matches(name, similar)} To use local weights, copy them into weights/ and set "
            "model.weights to their path."
        ) from None


def fetched_commit(repository: str, revision: str | None) -> str:
    """The commit that `revision` stood for when it was last fetched. This asks only the cache."""
    from huggingface_hub import snapshot_download  # torchvision's models do without it

    folder = snapshot_download(
        repository, revision=revision, allow_patterns=[], local_files_only=True
    )
    return Path(folder).name

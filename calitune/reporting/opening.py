"""What happens to 100 images: of the class that fares worst, and of all classes together."""

from dataclasses import dataclass

from calitune.evaluation.stored import Evaluation, Shipped
from calitune.reporting import words

FEWEST_JUDGED = 5  # held-out images; a class with fewer is the worst only if every class has fewer
MOSTLY_UNFAMILIAR = 0.25  # of the images
HARDLY = 0.25  # of a constant answer's mistakes; a model that avoids fewer is hardly better


@dataclass(frozen=True)
class Hundred:
    """Of 100 images like the held-out ones. The three add up to 100."""

    right: int
    wrong: int
    referred: int
    has_mistakes: bool  # even where they round to none
    sentence: str


def alarm(shipped: Shipped) -> str:
    """What leads the answer where many images are unfamiliar."""
    if not shipped.unfamiliar or (shipped.unfamiliar.value or 0) < MOSTLY_UNFAMILIAR:
        return ""
    return (
        f"{shipped.unfamiliar.count:,} of these {shipped.unfamiliar.rows:,} images are unlike "
        "those that the model learnt from, so it refers them as unfamiliar."
    )


def of_all_classes(shipped: Shipped) -> Hundred:
    decided = shipped.decided_accuracy
    right, wrong, referred = _per_hundred(decided.count, decided.rows, shipped.images)
    has_mistakes = decided.count < decided.rows
    how = "with a wrong label or a missing one" if shipped.labels else "wrongly"
    errors = f"about {wrong} of those {how}" if wrong else f"fewer than 1 of those {how}"
    errors = errors if has_mistakes else "with no mistake so far"
    sentence = f"the model decides {right + wrong}, {errors}, and {_go(referred)} to a person"
    if not decided.rows:
        sentence = "the model decides none: all go to a person"
    return Hundred(right, wrong, referred, has_mistakes, f"Of 100 images, {sentence}.")


def of_worst_class(evaluation: Evaluation) -> Hundred | None:
    """The class that is missed most often or, among equals, the rarest. None if all is referred."""
    shipped = evaluation.leading
    columns = shipped.per_class.rows, shipped.outcomes.referred, shipped.outcomes.escaped
    counts = list(zip(*columns, strict=True))

    def badness(label: int) -> tuple[bool, float, int, int]:
        rows, referred, escaped = counts[label]
        return rows >= FEWEST_JUDGED or escaped > 1, escaped / rows, -rows, referred

    judged = [label for label, (rows, *_) in enumerate(counts) if rows]
    if not judged or shipped.referred.value == 1:
        return None
    rows, sent, escaped = counts[label := max(judged, key=badness)]
    caught, missed, referred = _per_hundred(rows - sent - escaped, rows - sent, rows)
    few = {0: "fewer than 1 is" if escaped else "none is", 1: "1 is"}
    sentence = (
        f"Of 100 images of {evaluation.classes[label]!r}{', which fares worst' * bool(escaped)}, "
        f"the model catches {caught or 'none'}, {_go(referred)} to a person, and "
        f"{few.get(missed, f'{missed} are')} missed ({escaped:,} of {rows:,} held out)."
    )
    return Hundred(caught, missed, referred, bool(escaped), sentence)


def against_a_constant(evaluation: Evaluation) -> str:
    """What always giving the commonest class would score, beside the model's accuracy."""
    shipped = evaluation.leading
    if shipped.labels:
        return ""
    commonest = max(range(len(evaluation.classes)), key=shipped.per_class.rows.__getitem__)
    right, images = shipped.per_class.rows[commonest], shipped.accuracy.rows
    gain = shipped.accuracy.count - right
    verdict = ", which is hardly more" * (gain < HARDLY * (images - right))
    return (
        f"Always answering {evaluation.classes[commonest]!r} gets {words.percent(right / images)} "
        f"right. The model's labels get {words.percent(shipped.accuracy.value)}"
        f"{verdict if gain > 0 else ', which is no more'}."
    )


def _per_hundred(right: int, decided: int, images: int) -> tuple[int, int, int]:
    """The right, the wrong and the referred. Rounding never turns some images into none or all."""
    kept = min(max(round(100 * decided / images), bool(decided)), 99 + (decided == images))
    wrong = min(round(100 * (decided - right) / images), kept)
    return kept - wrong, wrong, 100 - kept


def _go(images: int) -> str:
    return {0: "none goes", 1: "1 goes"}.get(images, f"{images} go")

"""Findings on the classes' names: two that a person takes for one, and one that means no label."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Iterator, Sequence
from decimal import Decimal

from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.entries import Entry, by_key, labels_among

# Not NA, none or unknown, which are often real classes.
_NO_ANSWER = re.compile(r"skip(ped)?|un_?labell?ed|to_?do|nan|null|#?n/a|\?+|\{\}", re.IGNORECASE)
_NEGATIVE = re.compile(r"[-−]\d+(\.0*)?")
# Cyrillic and Greek letters that are drawn as Latin ones, Arabic's as Persian's, and dashes.
_TWINS = str.maketrans(
    "АВЕКМНОРСТУХІЈЅаеорсухіјѕΑΒΕΖΗΙΚΜΝΟΡΤΥΧονı" + "\u064a\u0649\u0643\u06c1\u06be" + "‐–—−",
    "ABEKMHOPCTYXIJSaeopcyxijsABEZHIKMNOPTYXovi" + "\u06cc\u06cc\u06a9\u0647\u0647" + "----",
)
# Accents, Hebrew's points, Arabic's vowels and its lengthening stroke, and emoji's styles.
_MARKS = re.compile("[\u0300-\u036f\u05b0-\u05c2\u064b-\u0655\u0640\ufe00-\ufe0f]")
_CODES = re.compile(r"\\x[0-9a-f]{2}(\[[\d;]*m)?")  # control codes, as `tidy` spells them out
# A number, a sign at either end as in -1 and A-, or any character that is no mere punctuation.
_PART = re.compile(r"""(\d+(?:\.\d+)?)|(^-|-$|[^-\s_.,;:/()'"‘’“”`])""")


def check_names(entries: Sequence[Entry], confirmed: Collection[str]) -> Iterator[Facts]:
    """`confirmed` are the names in data.class_names, which the user means as they are."""
    names = sorted(labels_among(entries))
    alike = by_key((_skeleton(name), name) for name in names).values()
    if similar := [each for each in alike if len(each) > 1 and not set(each) <= set(confirmed)]:
        yield facts.SimilarClasses(classes=similar)

    placeholders = list(filter(_NO_ANSWER.fullmatch, names))
    negative = list(filter(_NEGATIVE.fullmatch, names))
    others = {name.strip("+").removesuffix(".0") for name in names if name not in negative}
    if len(negative) == 1 and others != {"1"}:  # -1 and 1 are a usual pair of classes
        placeholders += negative
    for name in placeholders:
        if name not in confirmed:
            yield facts.PlaceholderLabel(
                label=name, ids=[e.id for e in entries if name in e.labels]
            )


def _skeleton(name: str) -> Hashable:
    """The name without case, accents, punctuation, a plural's s, or what cannot be seen."""
    text = unicodedata.normalize("NFKD", _CODES.sub("", name)).translate(_TWINS).casefold()
    text = "".join(each for each in _MARKS.sub("", text) if unicodedata.category(each) != "Cf")
    parts = _PART.findall(re.sub(r"(?<=[a-z]{2}[a-rt-z])s$", "", text))
    return tuple(Decimal(number) if number else sign for number, sign in parts) or name

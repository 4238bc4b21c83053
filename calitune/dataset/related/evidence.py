"""The one test of whether a proposed grouping is real.

It must have the shape of subjects: many groups, each a small part of its class. And the images that
it joins must look more alike than others of their class do, or share a label more often than
chance. Numbering fails the second test, and a class's name or a few broad folders fail the first.
"""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph
from scipy.special import bdtrc

from calitune.dataset.entries import PLACEHOLDERS
from calitune.dataset.related.look import patterns_of
from calitune.dataset.related.proposals import Proposal
from calitune.proportions import typical_size

FEWEST_GROUPS, PLENTY = 8, 100
FEWEST_TITLED = 3  # one for each split
BROAD = 0.3  # of its class; a subject has less, on average
BROAD_FOR_WORDS = 0.05  # the same for names without a number, which more often name kinds
COMMON = 0.35  # of the images must be joined for their labels to count as evidence
WHOLE = 0.9  # a name that so much of a class has is that class's name
ALPHA = 1e-4  # of each sign test; some dozens of proposals are tested
LEAST_WINS = 0.6  # so that a large set does not turn a slight likeness into subjects
LEAST_KAPPA = 0.3  # the same for labels: of the pairs that differ by chance, so many must agree
FEWEST_PAIRS, MOST_PAIRS = 30, 400

Pairs = tuple[np.ndarray, np.ndarray]  # rows


@dataclass(frozen=True)
class Evidence:
    """What proposals are judged by. The rows are in a random order."""

    labels: np.ndarray  # (N,) a number for each image's labels; -1 for an unlabelled image
    classes: np.ndarray  # (N,) the same, but all 0 in a multi-label task
    sketches: np.ndarray  # (N, SIDE, SIDE)
    colours: np.ndarray  # (N, pixels, 3)

    def subjects(
        self, proposal: Proposal, groups: np.ndarray, holds_inside: bool
    ) -> np.ndarray | None:
        """(N,) the name of each image's subject, or "". None if the proposal is not real.

        Earlier proposals made the (N,) `groups`. This one is judged by what it adds to them.
        `holds_inside` says that it has passed inside each folder, and is now tried across them.
        """
        is_first, many = typical_size(groups) == 1, math.sqrt(len(groups)) / 3
        # People make a column or a folder for each subject on purpose.
        is_meant = proposal.standing != "guess" and len(set(proposal.keys)) >= FEWEST_GROUPS
        names = self._without_kinds(proposal, trusts_words=is_meant)
        own = numbered_by(names)
        merged = components(groups, own)
        count, joining = len(merged) / typical_size(merged), (np.bincount(own) > 1).sum()
        if proposal.standing == "titled":
            is_enough = len(set(names) - {""}) >= FEWEST_TITLED
            return names if is_enough and (is_first or count >= max(FEWEST_GROUPS, many)) else None
        if min(count, joining) < FEWEST_GROUPS or count < many:
            return None
        if self._part_of_class(merged)[names != ""].mean() >= BROAD:
            return None
        if is_meant and is_first and count >= 2 * many:
            return names
        # Numbers may start anew in each class. Joining those does no harm while many groups remain.
        if holds_inside and count >= min(PLENTY, 0.45 * len(groups) / typical_size(groups)):
            return names

        pairs = _pairs_within(own, groups)
        if len(pairs[0]) < FEWEST_PAIRS:  # it adds too little to test, so test all of it
            pairs = _pairs_within(own, np.arange(len(own)))
        # Images of one folder share a label for that reason alone, and a few names by coincidence.
        is_common = (np.bincount(own)[own] > 1).mean() > COMMON
        by_label = proposal.scopes is None and is_common and self._share_labels(pairs)
        return names if by_label or self._look_alike(pairs) else None

    def _without_kinds(self, proposal: Proposal, trusts_words: bool) -> np.ndarray:
        """The names, with "" for placeholders, and for those of a class or of a kind of image."""
        keys = names = np.array(proposal.keys, object)
        if proposal.scopes:
            names = np.array(proposal.scopes, object) + "/" + keys
        codes, distinct = pd.factorize(keys)
        is_kind = np.array([not key or key.casefold() in PLACEHOLDERS for key in distinct])[codes]
        part = self._part_of_class(numbered_by(names))
        is_word = np.array([not re.search(r"\d", key) for key in distinct])[codes] & ~is_kind
        if not trusts_words and (is_word.mean() < 0.5 or part[is_word].mean() > BROAD_FOR_WORDS):
            is_kind |= is_word
        if proposal.standing == "guess" or (part > WHOLE).mean() > WHOLE:
            is_kind |= part > WHOLE
        return np.where(is_kind, "", names)

    def _part_of_class(self, groups: np.ndarray) -> np.ndarray:
        """(N,) the proportion of each image's class that is in its group."""
        classes = self.classes + 1
        cells = pd.factorize(groups * (classes.max() + 1) + classes)[0]
        return np.asarray(np.bincount(cells)[cells] / np.bincount(classes)[classes])

    def _share_labels(self, pairs: Pairs) -> bool:
        first, second = (self.labels[rows] for rows in pairs)
        is_known = (first >= 0) & (second >= 0)
        first, second = first[is_known], second[is_known]
        agree, by_chance = first == second, first == np.random.default_rng(0).permutation(second)
        is_clear = agree.sum() - by_chance.sum() > LEAST_KAPPA * (~by_chance).sum()
        return bool(is_clear) and _mostly_higher(agree, by_chance)

    def _look_alike(self, pairs: Pairs) -> bool:
        """Whether the pairs are closer in pattern or in colour than with a stranger in each."""
        first, second = pairs
        by_class = np.argsort(self.classes, kind="stable")
        ordered, wanted = self.classes[by_class], self.classes[second]
        ends = ordered.searchsorted(wanted), ordered.searchsorted(wanted, "right")
        strangers = by_class[np.random.default_rng(0).integers(*ends)]
        for describe in (self._patterns, self._palettes):
            own, near, far = map(describe, (first, second, strangers))
            if _mostly_higher(*(np.linalg.norm(own - each, axis=1) for each in (far, near))):
                return True
        return False

    def _patterns(self, rows: np.ndarray) -> np.ndarray:
        return patterns_of(self.sketches[rows])

    def _palettes(self, rows: np.ndarray) -> np.ndarray:
        """Brightness, hues and their spreads, which a crop or a turn changes little."""
        opponents = np.array([[1, 1, 1], [4, -4, 0], [2, 2, -4]]).T / 3
        colours = self.colours[rows] @ opponents
        grain = np.abs(np.diff(self.sketches[rows].astype(np.float32))).mean(axis=(1, 2))
        return np.column_stack([colours.mean(axis=1), colours.std(axis=1), 4 * grain])


def numbered_by(names: np.ndarray) -> np.ndarray:
    """(N,) groups from 0, by equal names. An image with the name "" is a group of its own."""
    codes = pd.factorize(names)[0]
    return np.asarray(pd.factorize(np.where(names == "", -1 - np.arange(len(names)), codes))[0])


def components(*groupings: np.ndarray) -> np.ndarray:
    """(N,) the smallest groups that keep each group of every (N,) grouping whole."""
    firsts = [np.unique(each, return_index=True)[1][each] for each in groupings]
    rows = np.tile(np.arange(count := len(groupings[0])), len(groupings))
    links = coo_array((np.ones(len(rows)), (rows, np.concatenate(firsts))), (count, count))
    return np.asarray(csgraph.connected_components(links, directed=False)[1])


def _pairs_within(groups: np.ndarray, earlier: np.ndarray) -> Pairs:
    """Pairs that share a group and no image, with at most one image from each `earlier` group."""
    rows = np.sort(np.unique(groups * len(groups) + earlier, return_index=True)[1])
    rows = rows[np.argsort(groups[rows], kind="stable")]
    places = np.arange(len(rows)) - groups[rows].searchsorted(groups[rows])
    odd = np.flatnonzero(places % 2)
    odd = odd[np.argsort(places[odd], kind="stable")][:MOST_PAIRS]  # from every group in turn
    return rows[odd - 1], rows[odd]


def _mostly_higher(first: np.ndarray, second: np.ndarray) -> bool:
    """A one-sided sign test."""
    wins, trials = int((first > second).sum()), int((first != second).sum())
    return wins > LEAST_WINS * trials and bool(bdtrc(wins - 1, trials, 0.5) < ALPHA)

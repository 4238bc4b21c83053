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
from scipy.special import bdtrc, ndtri

from calitune.dataset.entries import PLACEHOLDERS
from calitune.dataset.related.look import patterns_of
from calitune.dataset.related.proposals import Proposal
from calitune.dataset.units import INSIDE

FEWEST_GROUPS, PLENTY = 8, 100
FEWEST_TITLED = 3  # one for each split
BROAD = 0.3  # of its class; a subject has less, on average
# Names without a number more often name kinds, such as breeds. They must be a smaller part of their
# class, their groups must be of similar size, and a group's images may outnumber the groups only by
# a factor.
BROAD_FOR_WORDS, EVEN = 0.05, 0.5
LARGEST_FOR_WORDS = {"guess": 1, "folder": 3, "titled": math.inf}
COMMON = 0.35  # of the images must be joined for their labels to count as evidence
WHOLE = 0.9  # a name that so much of a class has is that class's name
ALPHA = 1e-4  # of each test; some dozens of proposals are tested
LEAST_WINS = 0.6  # of the comparisons, or a large set would turn a slight likeness into subjects
LEAST_WINS_ACROSS = 0.85  # for names that each class has once, which are usually its numbering
LEAST_KAPPA = 0.3  # the same for labels: of the pairs that differ by chance, so many must agree
FEWEST_PAIRS, MOST_PAIRS = 30, 400
MOST_UNTESTED = 4  # times by which the largest group may grow through too few pairs to test

Pairs = tuple[np.ndarray, np.ndarray]  # rows


@dataclass(frozen=True)
class Evidence:
    """What proposals are judged by. The rows are in a random order."""

    labels: np.ndarray  # (N,) a number for each image's labels; -1 for an unlabelled image
    classes: np.ndarray  # (N,) the same, but -1 for rare sets of labels in a multi-label task
    sketches: np.ndarray  # (N, SIDE, SIDE)
    colours: np.ndarray  # (N, pixels, 3)

    def subjects(
        self, proposal: Proposal, groups: np.ndarray, holds_inside: bool
    ) -> np.ndarray | None:
        """(N,) the name of each image's subject, or "". None if the proposal is not real.

        Earlier proposals made the (N,) `groups`. This one is judged by what it adds to them.
        `holds_inside` says that it has passed inside each folder, and is now tried across them.
        """
        for each in proposal.readings():
            names = self._without_kinds(each, holds_inside)
            if self._is_real(each, names, groups, holds_inside):
                return names
        return None

    def _is_real(
        self, proposal: Proposal, names: np.ndarray, groups: np.ndarray, holds_inside: bool
    ) -> bool:
        is_first = (np.bincount(groups)[groups[names != ""]] == 1).all()
        own, many = numbered_by(names), math.sqrt(len(groups)) / 3
        merged = components(groups, own)
        count, joining = _effective_count(merged), (np.bincount(own) > 1).sum()
        if proposal.standing == "titled":
            is_enough = len(set(names) - {""}) >= FEWEST_TITLED
            return is_enough and bool(is_first or count >= max(FEWEST_GROUPS, many))
        is_meant = is_first and _is_meant(proposal)
        if joining < FEWEST_GROUPS or count < max(many, 0 if is_meant else FEWEST_GROUPS):
            return False
        if self._part_of_class(merged)[names != ""].mean() >= BROAD:
            return False
        if is_meant and count >= 2 * many:
            return True
        # Numbers may start anew in each class. Joining those does no harm while many groups remain.
        if holds_inside and count >= min(PLENTY, 0.45 * _effective_count(groups)):
            return True

        pairs = _pairs_within(own, groups)
        if len(pairs[0]) < FEWEST_PAIRS:  # it adds too little to test, so test all of it
            if np.bincount(own).max() > MOST_UNTESTED * np.bincount(groups).max() and not is_first:
                return False
            pairs = _pairs_within(own, np.arange(len(own)))
        # Images of one folder share a label for that reason alone, and a few names by coincidence.
        is_common = (np.bincount(own)[own] > 1).mean() > COMMON
        by_label = proposal.scopes is None and is_common and self._share_labels(pairs)
        return bool(by_label) or self._look_alike(pairs, own)

    def _without_kinds(self, proposal: Proposal, holds_inside: bool) -> np.ndarray:
        """The names, with "" for placeholders, and for those of a class or of a kind of image."""
        keys = names = np.array(proposal.keys, object)
        if proposal.scopes:
            names = keys + INSIDE + np.array(proposal.scopes, object)
        codes, distinct = pd.factorize(keys)
        is_kind = np.array([not key or key.casefold() in PLACEHOLDERS for key in distinct])[codes]
        part = self._part_of_class(own := numbered_by(names))
        is_word = np.array([not re.search(r"\d", key) for key in distinct])[codes] & ~is_kind
        if is_word.any() and not holds_inside:
            count = _effective_count(own[is_word])
            is_large = is_word.sum() / count > LARGEST_FOR_WORDS[proposal.standing] * count
            is_doubtful = (
                is_word[~is_kind].mean() < 0.5
                or self._part_of_class(codes)[is_word].mean() > BROAD_FOR_WORDS
                or _effective_count(codes[is_word]) < EVEN * len(set(codes[is_word]))
            )
            is_kind |= is_word & (is_large or (is_doubtful and not _is_meant(proposal)))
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
        if not len(first):
            return False
        agree, by_chance = first == second, (first[:, None] == second).mean()
        is_clear = agree.mean() - by_chance > LEAST_KAPPA * (1 - by_chance)
        return bool(is_clear and bdtrc(agree.sum() - 1, len(agree), by_chance) < ALPHA)

    def _look_alike(self, pairs: Pairs, own: np.ndarray) -> bool:
        """Whether the pairs are closer, in pattern or in colour, than strangers of their class.

        Strangers are of another of the (N,) `own` groups: from the other pairs, and one at random
        for each pair, since a small class may have no other pair.
        """
        first, second = pairs
        by_class = np.argsort(self.classes, kind="stable")
        ordered, wanted = self.classes[by_class], self.classes[second]
        ends = ordered.searchsorted(wanted), ordered.searchsorted(wanted, "right")
        others = np.append(second, by_class[np.random.default_rng(0).integers(*ends)])
        is_stranger = (self.classes[others] == wanted[:, None]) & (own[others] != own[first, None])
        is_numbering = (self.classes[first] != wanted).mean() > WHOLE
        wins = LEAST_WINS_ACROSS if is_numbering else LEAST_WINS
        for describe in (self._patterns, self._palettes):
            rows, columns = describe(first), describe(others)
            # The squared distances, less a constant in each row.
            if _ranks_low((columns**2).sum(axis=1) - 2 * rows @ columns.T, is_stranger, wins):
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


def _effective_count(groups: np.ndarray) -> float:
    """The number of equal groups in which two images would share a group as often as in these."""
    return float(len(groups) ** 2 / (np.bincount(groups) ** 2).sum())


def _is_meant(proposal: Proposal) -> bool:
    """Whether it has many folders or a titled column, which people make for subjects on purpose."""
    return proposal.standing != "guess" and len(set(proposal.keys)) >= FEWEST_GROUPS


def _pairs_within(groups: np.ndarray, earlier: np.ndarray) -> Pairs:
    """Pairs that share a group and no image, with at most one image from each `earlier` group."""
    rows = np.sort(np.unique(groups * len(groups) + earlier, return_index=True)[1])
    rows = rows[np.argsort(groups[rows], kind="stable")]
    places = np.arange(len(rows)) - groups[rows].searchsorted(groups[rows])
    odd = np.flatnonzero(places % 2)
    odd = odd[np.argsort(places[odd], kind="stable")][:MOST_PAIRS]  # from every group in turn
    return rows[odd - 1], rows[odd]


def _ranks_low(distances: np.ndarray, is_stranger: np.ndarray, wins: float) -> bool:
    """A one-sided rank-sum test, stratified by row, of the diagonal against the strangers."""
    counts = is_stranger.sum(axis=1)
    signs = (np.sign(distances - distances.diagonal()[:, None]) * is_stranger).sum(axis=1)
    signs, counts = signs[counts > 0] / counts[counts > 0], counts[counts > 0]
    deviation = math.sqrt(((counts + 2) / (3 * counts)).sum())
    return bool(signs.sum() > max((2 * wins - 1) * len(signs), -ndtri(ALPHA) * deviation))

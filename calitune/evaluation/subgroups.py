"""Results by the user's own columns, such as site or sex, and which gaps are significant."""

import numpy as np
import pandas as pd

from calitune import proportions
from calitune.core.outputs import Outputs
from calitune.core.split import SUBGROUP
from calitune.evaluation.intervals import proportion
from calitune.evaluation.stored import Subgroup, SubgroupColumn

MOST_VALUES = 20  # a column with more is summarised by its commonest values
FEWEST_ROWS = 20  # for a line of its own in such a column


def by_subgroup(
    test: Outputs, hits: np.ndarray, referred: np.ndarray, positive: int | None
) -> list[SubgroupColumn]:
    """Each subgroup's figures, and whether they are significantly below all other rows'.

    The chance of any false gap, over all columns and figures together, is 5% at most (Bonferroni).
    """
    groups = test.groups
    scopes = {"accuracy": np.ones(len(test), bool)}  # the rows that each tested figure is about
    if positive is not None:
        scopes |= {"sensitivity": test.targets == positive, "specificity": test.targets != positive}
    columns = [name for name in test.rows.columns if name.startswith(SUBGROUP)]
    members = {column: _members(test.rows[column]) for column in columns}
    p_values = {
        (column, value, figure): _fisher_p_value(hits, groups, rows & scope, ~rows & scope)
        for column in columns
        for value, rows in members[column].items()
        for figure, scope in scopes.items()
        if (rows & scope).any() and (~rows & scope).any()
    }
    gaps = {key for key, p_value in p_values.items() if p_value * len(p_values) < proportions.ALPHA}

    def subgroup(column: str, value: str | None, rows: np.ndarray) -> Subgroup:
        figures = {
            name: proportion(hits, groups, of=rows & scope) for name, scope in scopes.items()
        }
        return Subgroup(
            value=value,
            figures=figures | {"referred": proportion(referred, groups, of=rows)},
            gaps=[figure for figure in scopes if (column, value, figure) in gaps],
        )

    return [
        SubgroupColumn(
            name=column.removeprefix(SUBGROUP),
            values=test.rows[column].nunique(),
            subgroups=[subgroup(column, value, rows) for value, rows in members[column].items()],
        )
        for column in columns
    ]


def _members(column: pd.Series) -> dict[str | None, np.ndarray]:
    """(N,) booleans for each value that gets a line, and under None for all the other rows."""
    cells = column.to_numpy(str)
    values, counts = np.unique(cells, return_counts=True)
    if len(values) > MOST_VALUES:
        commonest = np.argsort(-counts, kind="stable")[:MOST_VALUES]
        values = values[np.sort(commonest[counts[commonest] >= FEWEST_ROWS])]
    # Numbers, such as ages, go in their own order, and text comes after them.
    numbers = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(float)
    values = values[np.argsort(numbers, kind="stable")]
    members: dict[str | None, np.ndarray] = {str(value): cells == value for value in values}
    rest = ~np.isin(cells, values)
    if members and rest.any():
        members[None] = rest
    return members


def _fisher_p_value(
    hits: np.ndarray, groups: np.ndarray | None, inside: np.ndarray, outside: np.ndarray
) -> float:
    """Fisher's one-sided p for fewer hits inside than outside, on effective sample sizes."""
    from scipy.stats import fisher_exact  # slow to import, and most runs have no use for it

    both = inside | outside
    group = proportions.numbered(groups, len(hits))
    # From both sides together: a small subgroup cannot show how alike a group's rows are.
    correlation = proportions.intraclass_correlation(hits[both].astype(float), group[both])
    table = []
    for rows in (inside, outside):
        effect = proportions.kish_design_effect(group[rows], correlation)
        table.append([round(hits[rows].sum() / effect), round((~hits[rows]).sum() / effect)])
    return float(fisher_exact(table, alternative="less").pvalue)

"""Tests of intervals and p-values, against SciPy's tests and against brute force."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from fastvideo_core.measures.statistics import GroupSums, holm, mean_of, mean_product

FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 12))


def test_interval_of_independent_values_is_students():
    assert mean_of(FIRST, range(12)).interval == pytest.approx(stats.ttest_1samp(FIRST, 0).confidence_interval())


def test_repeating_each_value_within_its_group_does_not_narrow_the_interval():
    repeated = mean_of(FIRST.repeat(5), np.arange(12).repeat(5).tolist())
    assert repeated.interval == pytest.approx(stats.ttest_1samp(FIRST, 0).confidence_interval())


def test_difference_over_shared_groups_is_the_paired_t_test():
    difference = mean_of(FIRST, range(12)) - mean_of(SECOND, range(12))
    assert difference.p_value == pytest.approx(stats.ttest_rel(FIRST, SECOND).pvalue)


def test_difference_over_separate_groups_is_a_little_more_careful_than_welchs_test():
    difference = mean_of(FIRST + 1, range(12)) - mean_of(SECOND, range(12, 24))
    welch = stats.ttest_ind(FIRST + 1, SECOND, equal_var=False)
    assert difference.value / difference.standard_error == pytest.approx(welch.statistic, rel=0.03)
    assert difference.p_value > welch.pvalue


def test_one_large_group_among_small_ones_gives_no_more_false_findings_than_the_level():
    sizes = [30, 1, 1, 1, 1]
    groups = np.arange(5).repeat(sizes).tolist()
    draws = np.random.default_rng(2).normal(size=(400, 5))
    assert np.mean([mean_of(values.repeat(sizes), groups).p_value < 0.05 for values in draws]) <= 0.05


def test_one_group_has_no_interval():
    assert mean_of(FIRST, [0] * 12).interval is None


def test_equal_sets_do_not_differ():
    assert (mean_of(FIRST, range(12)) - mean_of(FIRST[::-1], range(11, -1, -1))).p_value == pytest.approx(1)


def test_mean_product_equals_brute_force_over_pairs_from_different_groups():
    vectors = np.random.default_rng(1).normal(size=(2, 6, 3))
    groups = ["aabbcd", "bcceff"]

    def brute_force(left_out):
        pairs = product(zip(vectors[0], groups[0], strict=True), zip(vectors[1], groups[1], strict=True))
        return np.mean([x @ y for (x, a), (y, b) in pairs if a != b and left_out not in (a, b)])

    estimate = mean_product(GroupSums(vectors[0], groups[0]), GroupSums(vectors[1], groups[1]))
    assert estimate.value == pytest.approx(brute_force(None))
    assert estimate.changes == pytest.approx({group: brute_force(group) - brute_force(None) for group in "abcdef"})


def test_holm_multiplies_each_p_value_by_the_tests_that_remain_and_keeps_their_order():
    assert holm({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005}) == pytest.approx(
        {"a": 0.03, "b": 0.06, "c": 0.06, "d": 0.02}
    )

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from ocularshards.evaluation.analysis import Fusion, groups
from ocularshards.evaluation.statistics import Bootstrap, Roc, interval, rates, sorted_scores, threshold_at
from ocularshards.evaluation.trials import make_trials, metrics_for, places_in, score_pairs

tied_scores = st.lists(st.integers(0, 12), min_size=1, max_size=40)


@given(tied_scores, tied_scores, st.floats(0, 0.99))
def test_rates_agree_with_scikit_learn_even_with_ties(genuine, impostor, target):
    labels, scores = np.repeat([True, False], [len(genuine), len(impostor)]), np.array(genuine + impostor, np.float32)
    roc = Roc.of_sorted(*sorted_scores(scores, labels))
    fmr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    assert roc.auc == pytest.approx(roc_auc_score(labels, scores))
    assert roc.eer == pytest.approx(np.interp(0, fmr + tpr - 1, fmr), abs=1e-9)
    assert roc.fnmr_at(target) == pytest.approx(1 - tpr[fmr <= target + 1e-12].max())
    assert (
        np.mean(np.float32(impostor) >= np.float32(threshold_at(np.sort(np.float32(impostor)), target)))
        <= target + 1e-9
    )


def test_an_fmr_is_reported_only_where_it_means_ten_errors():
    roc = Roc.of_sorted(np.array([2.0]), np.array([1.0]))
    assert rates(roc, 999) == {"eer": 0, "auc": 100}
    assert list(rates(roc, 10_000)) == ["eer", "auc", "fnmr_at_1e-2", "fnmr_at_1e-3"]


@given(st.integers(0, 999), st.integers(1, 300))
def test_scores_are_the_formulas_with_zero_over_zero_as_zero(seed, length):
    rng = np.random.default_rng(seed)
    values = np.maximum(0, rng.standard_normal((30, length), np.float32)) * np.float32(10.0 ** rng.integers(-6, 4))
    first, second = rng.integers(30, size=(2, 200), dtype=np.int32)
    a, b = values[first].astype(float), values[second].astype(float)
    with np.errstate(invalid="ignore"):
        chi2 = np.nansum((a - b) ** 2 / (a + b), axis=1)
        cosine = np.nan_to_num((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    np.testing.assert_allclose(-score_pairs(values, first, second, ["chi2"], "cpu")["chi2"], chi2, rtol=1e-4)
    np.testing.assert_allclose(score_pairs(values, first, second, ["cosine"], "cpu")["cosine"], cosine, atol=1e-5)
    assert (metrics_for(values), metrics_for(-values - 1)) == (["cosine", "chi2"], ["cosine"])


def test_the_bootstrap_agrees_with_resampling_subjects_the_slow_way():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(30, dtype=np.int32), 6)
    first, second = np.triu_indices(len(labels), 1)
    genuine = labels[first] == labels[second]
    # Subjects differ in how hard they are, which resampling pairs would miss.
    scores = (rng.standard_normal(len(first)) + genuine * rng.uniform(0, 4, 30)[labels[first]]).astype(np.float32)
    slow = []
    for _ in range(300):
        synthetic = rng.multinomial(30, np.full(30, 1 / 30))
        weights = np.where(genuine, synthetic[labels[first]], synthetic[labels[first]] * synthetic[labels[second]])
        slow.append(100 * Roc.of_sorted(*sorted_scores(np.repeat(scores, weights), np.repeat(genuine, weights))).eer)
    bootstrap = Bootstrap(make_trials("all", first[None], second[None], genuine), labels, 1000, 0)
    fast = bootstrap(scores)["eer"]
    assert interval(fast) == pytest.approx(interval(np.array(slow)), abs=1.5)
    assert fast.std() == pytest.approx(np.std(slow), rel=0.15)
    # The same draws for every model.
    np.testing.assert_allclose(bootstrap(2 * scores)["eer"], fast)


@given(st.integers(0, 999), st.integers(2, 9), st.sampled_from([3, 40, 30_000]))
def test_each_resample_has_the_rates_of_its_pairs_repeated(seed, subjects, pairs):
    """Scores of few values are all levels of the bootstrap's curve, and fill its 16-bit sums many times over."""
    rng, labels = np.random.default_rng(seed), np.arange(subjects, dtype=np.int32)
    first, second = np.append([[0, 0], [0, 1]], rng.integers(subjects, size=(2, pairs)), axis=1)
    genuine = first == second
    scores = (rng.integers(4, size=len(first)) + genuine).astype(np.float32)
    found = Bootstrap(make_trials("all", first[None], second[None], genuine), labels, 5, seed)(scores)
    present = np.unique([first, second])
    for number, drawn in enumerate(
        np.random.default_rng([seed, 0, 0]).multinomial(len(present), [1 / len(present)] * len(present), 5)
    ):
        a, b = (drawn[np.searchsorted(present, side)] for side in (first, second))
        weights = np.where(genuine, a, a * b)
        same, other = sorted_scores(np.repeat(scores, weights), np.repeat(genuine, weights))
        if len(same) and len(other):
            expected = rates(Roc.of_sorted(same, other), int((~genuine).sum()))
            assert {name: values[number] for name, values in found.items()} == pytest.approx(expected)
        else:
            assert not found or np.isnan(found["eer"][number])


@given(st.integers(0, 999), st.integers(1, 2))
def test_a_list_is_found_in_another_only_where_that_has_all_its_trials(seed, eyes):
    rng = np.random.default_rng(seed)
    whole = make_trials("all", *rng.integers(4, size=(2, eyes, 50)), np.ones(50, bool))
    part = whole.keeping(np.append(rng.random(49) < 0.5, True))
    places = places_in(part, whole)
    assert (whole.first[:, places] == part.first).all() and (whole.second[:, places] == part.second).all()
    other = part.second.copy()
    other[-1, rng.integers(other.shape[1])] = 9
    assert places_in(make_trials("other", part.first, other, part.genuine), whole) is None


def test_fusion_is_a_weighted_sum_and_z_scoring_undoes_a_difference_of_scale():
    rng = np.random.default_rng(0)
    genuine = rng.random(20_000) < 0.2
    a, b = (rng.standard_normal(20_000, np.float32) + 2 * genuine.astype(np.float32) for _ in range(2))
    np.testing.assert_allclose(Fusion([a, b], genuine).scores({0: 0.3, 1: 0.7}, "raw"), 0.3 * a + 0.7 * b, atol=1e-6)
    uneven, equal = Fusion([a, 1000 * b], genuine), {0: 0.5, 1: 0.5}
    assert (uneven.roc(equal, "raw").eer, uneven.roc(equal, "z-scored").eer) == pytest.approx((0.159, 0.079), abs=0.01)
    assert (len(list(groups(9))), len(list(groups(11)))) == (502, 56)

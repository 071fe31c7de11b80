"""How often `prediction_test` rejects true nulls that are known to be hard.

Usage: python benchmarks/prediction_error_rates.py [SEED] [PART OF A CASE'S NAME, or textbook]
"""

import sys

import numpy as np
from scipy import stats

import foretest as ft

DESIGNS, RESPONSES = 40, 25
STATISTICS = ("covariance", "paired_t", "rank_sum")


def skewed_counts(rng, k):
    return rng.random((260, 3)), np.log1p(rng.negative_binomial(0.5, 0.6, (260, k))), {}


def rare_values(rng, k):
    return rng.poisson(0.1, (300, 40)), rng.random((300, k)) < 0.03, {}


def skewed_uneven_noise(rng, k):
    x = rng.normal(size=(1000, 3))
    return x, np.where(x[:, :1] > 0, 3, 1) * (rng.exponential(size=(1000, k)) - 1), {}


def cauchy_noise(rng, k):
    return rng.normal(size=(200, 20)), rng.standard_cauchy((200, k)), {}


def twenty_observations(rng, k):
    return rng.normal(size=(20, 2)), rng.exponential(size=(20, k)), {}


def noisy_copy(rng, k, size, width, mean):
    z = rng.normal(size=(size, width))
    y = mean(z)[:, None] + 0.5 * rng.normal(size=(size, k))
    return z + 0.3 * rng.normal(size=z.shape), y, {"given": z}


def copy_wavy(rng, k):
    return noisy_copy(rng, k, 400, 1, lambda z: np.sin(3 * z[:, 0]))


def copy_small_sample(rng, k):
    return noisy_copy(rng, k, 80, 2, lambda z: z[:, 0] ** 2 + z[:, 1])


def copy_interactions(rng, k):
    return noisy_copy(
        rng, k, 1000, 5, lambda z: z[:, 0] * z[:, 1] + np.sin(2 * z[:, 2] + z[:, 3]) + (z[:, 4] > 0)
    )


def copy_thirty_columns(rng, k):
    return noisy_copy(rng, k, 400, 30, lambda z: np.tanh(2 * z).sum(1) / 3)


def curves_of_many_columns(rng, k):
    """`x` holds the very curves in `given` that `y` follows, and there are too few rows to fit them all."""
    z = rng.normal(size=(400, 30))
    curves = np.column_stack([z**2, np.tanh(2 * z)])
    y = curves[:, [20, 55, 56, 57, 58, 59]].sum(1, keepdims=True) + 0.5 * rng.normal(size=(400, k))
    return curves + 0.3 * rng.normal(size=curves.shape), y, {"given": z}


def shared_state(rng, k):
    """Both `x` and `given` measure three hidden states, and `y` saturates in a sum of `given`."""
    state = rng.normal(size=(1000, 3))
    x, z = (state @ rng.normal(size=(3, width)) + rng.normal(size=(1000, width)) for width in (30, 20))
    return x, np.tanh(z @ rng.normal(size=(20, k)) / 4) + 0.5 * rng.normal(size=(1000, k)), {"given": z}


def donors(rng, k, count=6):
    groups = rng.integers(count, size=600)
    x, y = (rng.normal(size=(count, width))[groups] + rng.normal(size=(600, width)) for width in (5, k))
    return x, y, {"groups": groups}


def forty_donors(rng, k):
    return donors(rng, k, 40)


def own_slopes(rng, sizes, slopes):
    """Each donor has its own slope for each response, and they average 0."""
    groups = np.repeat(range(len(sizes)), sizes)
    x = rng.normal(size=(len(groups), 2))
    y = x[:, :1] * slopes[groups] + rng.normal(size=(len(x), slopes.shape[1]))
    return x, y, {"groups": groups}


def slopes_of_four_donors(rng, k):
    return own_slopes(rng, [75] * 4, rng.normal(size=(4, k)))


def slopes_of_unequal_donors(rng, k):
    return own_slopes(rng, [300, 100, 40, 20, 10, 5, 2, 1], rng.normal(size=(8, k)))


def slopes_skewed(rng, k):
    return own_slopes(rng, [25] * 12, rng.exponential(size=(12, k)) - 1)


def slopes_of_pairs(rng, k):
    return own_slopes(rng, [2] * 150, rng.normal(size=(150, k)))


def slopes_beside_singletons(rng, k):
    return own_slopes(rng, [1] * 60 + [60] * 4, rng.normal(size=(64, k)))


def autocorrelated_visits(rng, k):
    x, y = (rng.normal(size=(20, 15, width)).cumsum(1).reshape(300, width) for width in (3, k))
    return x, y, {"groups": np.arange(300) // 15}


def labels_of_eight_donors(rng, k):
    groups = np.arange(240) // 30
    labels = rng.permuted(np.tile(np.arange(8)[:, None] % 2, k), axis=0)
    return rng.lognormal(size=(8, 3))[groups] + rng.normal(size=(240, 3)), labels[groups], {"groups": groups}


def rare_cases_skewed_features(rng, k):
    return rng.lognormal(0, 1.5, (200, 3)), rng.permuted(np.tile(np.arange(200)[:, None] < 5, k), axis=0), {}


def five_folds(rng, k):
    return rng.normal(size=(60, 20)), rng.normal(size=(60, k)), {"n_folds": 5}


def linear_mean(rng, k):
    x = rng.normal(size=(300, 4))
    return x, x.sum(1, keepdims=True) + rng.exponential(size=(300, k)), {"null_learner": "linear"}


CASES = (
    skewed_counts, rare_values, skewed_uneven_noise, cauchy_noise, twenty_observations, copy_wavy,
    copy_small_sample, copy_interactions, copy_thirty_columns, shared_state, donors, forty_donors,
    five_folds, linear_mean, curves_of_many_columns, slopes_of_four_donors, slopes_of_unequal_donors,
    slopes_skewed, slopes_of_pairs, slopes_beside_singletons, autocorrelated_visits, labels_of_eight_donors,
    rare_cases_skewed_features,
)  # fmt: skip


def rates(case, rng, **options):
    pvalues = []
    for _ in range(DESIGNS):
        x, y, arguments = case(rng, RESPONSES)
        pvalues.append(ft.prediction_test(x, y, n_splits=2, rng=rng, **arguments, **options).pval)
    return f"{np.mean(np.array(pvalues) <= 0.05):.3f}, {np.mean(np.array(pvalues) <= 0.005):.3f}"


def textbook(rng):
    """Print the power at 0.05 of the default and of the F test, where that applies."""
    for name, rows, width in (("line", 200, 1), ("line", 200, 10), ("line", 200, 30), ("cases", 200, 10)):
        found = []
        for _ in range(200):
            x = rng.normal(size=(rows, width))
            y = x.sum(1) * np.sqrt((5 + 4 * width**0.5) / rows / width) + rng.normal(size=rows)
            if name == "cases":
                y = 1.0 * (np.arange(rows) < 5)
                x[:, 0] += 3 * y
            explained = np.square(np.linalg.qr(x - x.mean(0))[0].T @ y).sum() / rows / y.var()
            by_f = stats.beta.sf(explained, width / 2, (rows - 1 - width) / 2)
            found.append([ft.prediction_test(x, y, rng=rng).pval[0], by_f])
        print(
            name, width, "features: default and F test", np.mean(np.array(found) < 0.05, axis=0), flush=True
        )


def main(seed="0", chosen=""):
    if chosen == "textbook":
        textbook(np.random.default_rng(int(seed)))
        return
    forest = ft.learners.Forest(n_trees=20)
    columns = [("auto", "covariance"), ("linear", "covariance"), *((forest, name) for name in STATISTICS)]
    print("| Case | default | linear | forest | forest, paired t | forest, rank sum |\n" + "| --- " * 6 + "|")
    for case in CASES:
        if chosen in case.__name__:
            rng = np.random.default_rng(int(seed))
            cells = [rates(case, rng, learner=learner, statistic=name) for learner, name in columns]
            print(f"| {case.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

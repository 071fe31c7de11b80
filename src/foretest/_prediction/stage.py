"""One stage of a split: train on some rows, and test on the held-out ones.

1. Choose a `Strategy` for conditioning on Z, which trains the null model.
2. Train the learner on each set of features X.
3. Reduce its held-out prediction to the signal: the part that is due to X.
4. Test the signal, or compare the two models' losses, in `HeldOutTest`.

Cai, Lei and Roeder (2022, doi:10.1073/pnas.2205518119) train one learner with and without X. That rejects a
true null where X is a noisy copy of Z, which helps to learn E[y | Z]. Steps 1 and 3 are our own remedy.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from foretest._prediction.conditioning import (
    CovarianceDesign,
    NuisanceProjection,
    NuisanceRegression,
    nuisance_terms,
    standardised,
)
from foretest._prediction.fitting import Fit, Trainer, beyond_curves, curve_features, features_for
from foretest._prediction.scoring import HeldOutTest
from foretest._prediction.settings import Predictors, Settings
from foretest.learners._additive import Additive
from foretest.learners._presets import as_learner
from foretest.learners._protocol import Learner, Matrix, dense

_SHUFFLES = 8
"""Tuned: each costs one prediction, and their mean adds noise to the signal."""
_MIN_SIGNAL = 1e-6
"""Limit: a signal below this share of the prediction's range is rounding in single precision."""


@dataclass(frozen=True)
class Stage:
    """The rows that train a model, and the rows that test it."""

    train: np.ndarray
    test: np.ndarray
    seed: int

    @property
    def size(self) -> int:
        """The observations in the smaller part."""
        return min(len(self.train), len(self.test))


@dataclass(frozen=True)
class StageResult:
    """Each list has an array for each feature set, with these `responses` along its last axis."""

    responses: np.ndarray
    statistics: list[np.ndarray] = field(default_factory=list)
    """Three rows: the log p-value, the ratio of mean squared errors, and its standard error."""
    importance: list[np.ndarray] = field(default_factory=list)
    predictions: list[np.ndarray] = field(default_factory=list)
    failure: str | None = None


@dataclass(frozen=True)
class Strategy:
    """A way of conditioning on Z, with its null model trained. `_choose_strategy` picks one of four."""

    learner: Learner
    trainer: Trainer
    null: Fit
    terms: np.ndarray
    """What the covariance test regresses out of all responses and signals."""
    own_terms: list[np.ndarray] = field(default_factory=list)
    """What was learned of each response from Z, which it regresses out too."""
    curves: Matrix | None = None
    """The `curve_features`, if the terms do not suffice."""
    shuffles_x: bool = False


def run_stage(
    data: Predictors, y: np.ndarray, responses: np.ndarray, stage: Stage, settings: Settings
) -> list[StageResult]:
    """Test `y`, whose columns are numbered `responses`. If an estimator raises, each column is run alone."""
    try:
        return [_fit_and_test(data, y, responses, stage, settings)]
    except Exception as error:
        if not settings.is_foreign:
            raise
        if len(responses) == 1:
            return [StageResult(responses, failure=f"{type(error).__name__}: {error}")]
    return [run_stage(data, y[:, [one]], responses[[one]], stage, settings)[0] for one in range(y.shape[1])]


def _fit_and_test(
    data: Predictors, y: np.ndarray, responses: np.ndarray, stage: Stage, settings: Settings
) -> StageResult:
    strategy = _choose_strategy(data, y, stage, settings)
    groups = None if data.groups is None else data.groups[stage.test]
    design = CovarianceDesign(data.conditions, strategy.terms[stage.test], groups)
    threshold = strategy.trainer.huber_threshold
    test = HeldOutTest(
        y[stage.test].astype(float),
        strategy.null,
        strategy.own_terms,
        design,
        settings,
        threshold,
        stage.seed,
    )
    result = StageResult(responses)
    for x in data.sets:
        features = features_for(strategy.learner, x, data.given)
        held_out = features[stage.test]
        fit = strategy.trainer.fit(strategy.learner, features[stage.train], held_out)
        signal = fit.learned
        if strategy.shuffles_x:
            own = _without_curves(features[:, : x.shape[1]], strategy, stage.seed)[stage.test]
            signal = _part_due_to_x(fit, held_out, design.overall.residuals(own), stage.seed)
        if strategy.curves is not None:
            signal = beyond_curves(signal, strategy.curves[stage.test], design.overall, stage.seed)
        result.statistics.append(np.array([test.log_p(fit, signal), *test.mse_ratio(fit, signal)]))
        if settings.wants_importance:
            result.importance.append(_importance(fit, held_out, x.shape[1], test))
        if settings.wants_predictions:
            result.predictions.append(fit.predictions.astype(np.float32))
    return result


def _choose_strategy(data: Predictors, y: np.ndarray, stage: Stage, settings: Settings) -> Strategy:
    if settings.null_learner:
        return _compare_learners(data, y, stage, settings, settings.null_learner)
    curves = curve_features(data.conditions, stage.size)
    if settings.learner.sees_given and data.given.shape[1]:
        return _learn_given(data, y, stage, settings, curves)
    if curves is not None:
        return _regress_out_wide(data, y, stage, settings, curves)
    return _regress_out(data, y, stage, settings)


def _regress_out(data: Predictors, y: np.ndarray, stage: Stage, settings: Settings) -> Strategy:
    """Let the learner see X alone. The null model is the regression on the nuisance terms."""
    terms = nuisance_terms(data.conditions, stage.train, stage.size)
    trainer = _trainer(y, terms, stage, settings)
    null = trainer.fit(None, data.given[stage.train], data.given[stage.test])
    return Strategy(settings.learner, trainer, null, terms)


def _regress_out_wide(
    data: Predictors, y: np.ndarray, stage: Stage, settings: Settings, curves: Matrix
) -> Strategy:
    """As `_regress_out`, where Z has too many columns for the terms: the null model learns its curves."""
    terms = nuisance_terms(data.conditions, stage.train, stage.size)
    trainer = _trainer(y, terms, stage, settings)
    null = trainer.fit(Additive(), curves[stage.train], curves[stage.test])
    # The additive learner's curves in X would stand in for those in Z that the null model misses.
    learner = settings.learner if settings.learner.sees_given else Additive(has_curves=False)
    return Strategy(learner, trainer, null, terms, [null.learned], curves)


def _learn_given(
    data: Predictors, y: np.ndarray, stage: Stage, settings: Settings, curves: Matrix | None
) -> Strategy:
    """Let the learner see X beside the given features. The null model is the learner on those alone."""
    terms = nuisance_terms(data.conditions, stage.train, stage.size)
    # Where the terms fall short, a learner of all of E[y | Z] would carry what they miss into the signal.
    is_on_terms = settings.learner.partials_out or (curves is not None and not settings.learner.is_classifier)
    if is_on_terms:
        trainer = _trainer(y, terms, stage, settings)
    else:
        trainer = _trainer(y, nuisance_terms(data.covariates, stage.train, stage.size), stage, settings)
    null_learner = settings.given_learner or settings.learner
    null = trainer.fit(null_learner, data.given[stage.train], data.given[stage.test])
    own_terms = [null.learned]
    if curves is not None:
        on_terms = trainer if is_on_terms else _trainer(y, terms, stage, settings)
        own_terms.append(on_terms.fit(Additive(), curves[stage.train], curves[stage.test]).learned)
    return Strategy(settings.learner, trainer, null, terms, own_terms, curves, shuffles_x=True)


def _compare_learners(
    data: Predictors, y: np.ndarray, stage: Stage, settings: Settings, null_learner: Learner
) -> Strategy:
    """Train both learners on X; Z has no columns. If the null is a line, the test regresses X out."""
    trainer = _trainer(y, data.conditions, stage, settings)
    x = features_for(null_learner, data.sets[0], data.given)
    terms = standardised(x, stage.train) if settings.null_is_linear else data.conditions
    return Strategy(
        settings.learner, trainer, trainer.fit(null_learner, x[stage.train], x[stage.test]), terms
    )


def _trainer(y: np.ndarray, terms: np.ndarray, stage: Stage, settings: Settings) -> Trainer:
    nuisance = NuisanceRegression(terms[stage.train], terms[stage.test])
    # Two learners are compared as they are: a clipped line is no line.
    is_alone = settings.null_learner is None
    # Ranks ignore outliers, but least squares would fit them in place of the signal.
    clips_outliers = is_alone and settings.statistic == "rank_sum"
    is_huber = settings.loss == "huber"
    return Trainer(
        y[stage.train].astype(float),
        nuisance,
        stage.seed,
        is_huber=is_huber,
        is_bounded=is_alone,
        clips_outliers=clips_outliers,
    )


def with_given_learner(data: Predictors, stage: Stage, settings: Settings) -> tuple[Settings, str | None]:
    """Replace the null model of an estimator that needs more columns than are given, and return a warning.

    A pipeline that keeps ten components is one. It refuses the given features, but takes them beside X. The
    response of this trial is made up, so that no real one can change the null model of the others.
    """

    def error_on(x: np.ndarray) -> Exception | None:
        try:
            settings.learner.train(x, np.arange(len(x))[:, None] % 2.0, x[:, :0], stage.seed)
        except Exception as error:
            return error
        return None

    given = data.given[stage.train]
    error = error_on(given) if settings.learner.is_foreign and given.shape[1] else None
    if not isinstance(error, ValueError) or error_on(np.hstack([dense(data.sets[0][stage.train]), given])):
        return settings, None
    return replace(settings, given_learner=as_learner("learner", "auto", width=given.shape[1], loss=None)), (
        f"{settings.learner.name} cannot be fitted to the {given.shape[1]} given columns alone, so the "
        f"default learner is the null model. The error was: {error}"
    )


def _without_curves(x: np.ndarray, strategy: Strategy, seed: int) -> np.ndarray:
    """Take out of each feature the curves in Z that the terms lack. No response is used, so all rows can be.

    A curve is far easier to find in the one feature that holds it than in a prediction from many.
    """
    if strategy.curves is None:
        return x
    return beyond_curves(x, strategy.curves, NuisanceProjection(strategy.terms), seed)


def _part_due_to_x(fit: Fit, features: np.ndarray, residuals: np.ndarray, seed: int) -> np.ndarray:
    """Return f(X, Z) - mean f(X*, Z), where f is the learner's model and X the first features.

    Each copy X* keeps the regression of X on Z, and has its `residuals` shuffled. So what f gains from X as a
    mere copy of Z, it also gains from X*.
    """
    width = residuals.shape[1]
    expected = features[:, :width] - residuals
    shuffled = features.copy()
    total = np.zeros_like(fit.learned)
    rng = np.random.default_rng(seed)
    for _ in range(_SHUFFLES):
        shuffled[:, :width] = expected + residuals[rng.permutation(len(residuals))]
        total += fit.model(shuffled)
    part = fit.learned - total / _SHUFFLES
    return np.where(np.ptp(part, axis=0) > _MIN_SIGNAL * np.ptp(fit.learned, axis=0), part, 0)


def _importance(fit: Fit, held_out: Matrix, width: int, test: HeldOutTest) -> np.ndarray:
    """Return the rise of the held-out loss, in per cent, when each feature in turn is shuffled."""
    rng = np.random.default_rng(test.seed)
    shuffled = dense(held_out).copy()
    losses = []
    for feature in range(width):
        original = shuffled[:, feature].copy()
        shuffled[:, feature] = rng.permutation(original)
        learned = fit.model(sparse.csr_array(shuffled) if sparse.issparse(held_out) else shuffled)
        losses.append(test.loss(fit.with_nuisance(learned)).mean(0))
        shuffled[:, feature] = original
    loss = test.loss(fit.predictions).mean(0)
    return np.asarray(100 * (np.array(losses) - loss) / (loss + 1e-300))

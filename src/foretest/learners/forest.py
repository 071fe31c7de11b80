"""A random forest for many responses on one design."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foretest._counts import require_count
from foretest.learners.protocol import Learner, Model
from foretest.learners.trees import NODE, grow_forests, predict_forests


@dataclass(frozen=True, kw_only=True)
class Forest(Learner):
    """Breiman's regression forest, with the defaults of R's randomForest.

    As in R, a node becomes a leaf if none of the features that it draws can split it.

    Parameters
    ----------
    n_trees
        The number of trees.
    max_features
        How many features each node draws; by default, a third of them.
    node_size
        A node with no more observations than this is a leaf.
    bootstrap
        Whether each tree draws its observations with replacement.
    """

    n_trees: int = 100
    max_features: int | None = None
    node_size: int = 5
    bootstrap: bool = True

    def __post_init__(self) -> None:
        require_count("n_trees", self.n_trees)
        require_count("node_size", self.node_size)
        if self.max_features is not None:
            require_count("max_features", self.max_features)

    def responses_per_task(self, observations: int) -> int:
        """Keep a block's trees near the cache."""
        return int(np.clip(2**15 // observations, 1, 128))

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Sort each feature once, for all trees and responses."""
        # Nodes hold single precision, which must not be spent on an offset.
        responses = np.array(y.T, float, order="C")
        origin, mean = x[0].copy(), responses.mean(1)
        responses -= mean[:, None]
        columns = np.ascontiguousarray((x - origin).T, np.float32)
        order = np.argsort(columns, axis=1, kind="stable").astype(np.uint32)
        rank = np.empty_like(order)
        np.put_along_axis(rank, order, np.arange(len(x), dtype=np.uint32), axis=1)
        drawn = min(self.max_features or max(x.shape[1] // 3, 1), x.shape[1])
        roots = np.empty((y.shape[1], self.n_trees), np.uint32)
        # Room for the largest trees possible; the pages that stay unused take no memory.
        nodes = np.empty(roots.size * 2 * len(x), NODE)
        seeds = np.random.default_rng(seed).integers(2**64, size=self.n_trees, dtype=np.uint64)
        settings = drawn, int(self.node_size), bool(self.bootstrap)
        grow_forests(columns, order, rank, responses, *settings, seeds, roots, nodes)
        return lambda new: (
            mean + predict_forests(roots, nodes, np.ascontiguousarray(new - origin, np.float32)).T
        )

"""Why a gene, protein or response has no p-value."""

from enum import IntEnum

import numpy as np


class Status(IntEnum):
    """The one list for all tools. What is tested several times, as on several slides, takes its lowest.

    The numbers never reach a file: `_store` has its own.
    """

    TESTED = 0
    NO_FEATURES = 1
    """Tested, but classically."""
    CONSTANT = 2
    TOO_FEW_COUNTS = 3
    TOO_FEW_OBSERVATIONS = 4
    TOO_FEW_CELLS = 5
    NOT_DETECTED = 6
    MISSING = 7
    MASKED = 8
    LEARNER_FAILED = 9
    NO_GENES = 10
    CONTROL = 11
    TOO_FEW_DONORS = 12

    @property
    def label(self) -> str:
        """The words that users see."""
        return self.name.lower().replace("_", " ")


def status_labels(codes: np.ndarray) -> np.ndarray:
    """Return the label of each code."""
    return np.array([status.label for status in Status])[codes]

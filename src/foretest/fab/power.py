"""The power that the fitted shifts give, by formula."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from foretest.fab.inference import critical_values

_MOST_SHIFTS = 500
_SIZES = np.linspace(0, 6, 13)


def power_by_effect(aligned_shifts: np.ndarray, df: float, alpha: float) -> pd.DataFrame:
    """Return the power of one test at `alpha`, averaged over shifts that are positive where right."""
    from scipy.stats import nct

    shifts = np.sort(aligned_shifts)[:: 1 + len(aligned_shifts) // _MOST_SHIFTS]
    df = min(df, 1e4)
    limits = {
        "FAB": (critical_values(shifts, df, alpha), critical_values(-shifts, df, alpha)),
        "classical": (-special.stdtrit(df, [alpha / 2]),) * 2,
        "one-sided oracle": (-special.stdtrit(df, [alpha]), np.array([1e3])),
    }
    rows = []
    for method, (upper, lower) in limits.items():
        power = np.nan_to_num(nct.sf(upper, df, _SIZES[:, None])) + np.nan_to_num(
            nct.sf(lower, df, -_SIZES[:, None])
        )
        mean, error = power.mean(1), 1.96 * power.std(1) / np.sqrt(power.shape[1])
        rows.append(
            pd.DataFrame(
                {
                    "effect in standard errors": _SIZES,
                    "method": method,
                    "power": mean,
                    "power_low": mean - error,
                    "power_high": mean + error,
                }
            )
        )
    return pd.concat(rows, ignore_index=True)

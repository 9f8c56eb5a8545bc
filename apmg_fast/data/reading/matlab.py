"""Read the benchmarks' MATLAB files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def read_matrix(path: Path, name: str) -> NDArray[np.int64]:
    from scipy.io import loadmat  # a slow import that most data sets do not need
    from scipy.io.matlab import MatReadError

    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        return loadmat(path)[name].astype(np.int64)
    except (KeyError, IndexError, OSError, ValueError, MatReadError) as error:
        raise ValueError(f"{path} is not a MATLAB file with the matrix {name}: {error!r}") from error

"""A validation set without leakage: whole documents where possible, and no duplicate of a training sample."""

import numpy as np

from xihe.base.console import advice, log
from xihe.base.errors import UserError

MIN_DISTINCT = 500
DEFAULT_RATIO = 0.01
DEFAULT_CAP = 256


def hold_out(origins: np.ndarray, digests: np.ndarray, ratio: float | None) -> np.ndarray:
    """Mark the samples to hold out, given a hash of each one's source document and of its tokens.

    The choice depends on the data alone, not on --seed, so that runs can be compared.
    """
    count = len(digests)
    if ratio == 0:
        return np.zeros(count, bool)
    if ratio is None and len(np.unique(digests)) < MIN_DISTINCT:
        anyway = advice(" --val_ratio or --val_path asks for it anyway.")
        log(f"No validation: under {MIN_DISTINCT} distinct samples.{anyway}")
        return np.zeros(count, bool)
    wanted = min(round(count * DEFAULT_RATIO), DEFAULT_CAP) if ratio is None else max(1, round(count * ratio))

    held = _whole_documents(origins, wanted)
    held &= ~np.isin(digests, digests[~held])  # a sample with a twin in training stays there
    if held.sum() < wanted / 2:  # too few documents, or too large
        held = np.isin(digests, digests[-wanted:])
    if held.all():
        raise UserError(
            "the data has too few distinct samples to hold any out" + advice(". Use --val_ratio 0 or --val_path")
        )
    return held


def _whole_documents(origins: np.ndarray, wanted: int) -> np.ndarray:
    documents, sizes = np.unique(origins, return_counts=True)  # in order of hash, which is as good as shuffled
    chosen = []
    for document, size in zip(documents, sizes, strict=True):
        if size <= wanted:
            chosen.append(document)
            wanted -= size
        if wanted == 0:
            break
    return np.isin(origins, np.array(chosen, origins.dtype))

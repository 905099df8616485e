"""Seeing some sources more often than others."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.sources import find_sources

MAX_WEIGHT = 1000


class Source(NamedTuple):
    path: Path
    files: int
    weight: float


def weighted_sources(paths: Sequence[str], typed: str, fields: Fields = NO_FIELDS) -> list[Source]:
    sources = find_sources(paths, fields)
    try:
        weights = [float(weight) for weight in re.split(r"[,，\s]+", typed.strip())]
    except ValueError:
        weights = []
    if len(weights) != len(sources) or not all(0 < weight <= MAX_WEIGHT for weight in weights):
        raise UserError(
            f"--data_weights needs {len(sources)} number(s) above 0 and at most {MAX_WEIGHT}, one for each file or "
            f"folder in --data_path, not {typed!r}"
        )
    return [Source(path, len(files), weight) for (path, files), weight in zip(sources, weights, strict=True)]


def mix(sources: Sequence[Source], file_of: np.ndarray, targets: np.ndarray, seed: int) -> np.ndarray:
    """The samples of one epoch. A weight of 2.5 takes all of a source twice, and a random half of it once more."""
    source_of = np.repeat(np.arange(len(sources)), [source.files for source in sources])[file_of]
    rng, parts = np.random.default_rng(seed), []
    for index, source in enumerate(sources):
        own = rng.permutation(np.flatnonzero(source_of == index))
        parts.append(np.resize(own, max(round(len(own) * source.weight), min(len(own), 1))))
    total = sum(targets[part].sum(dtype=np.int64) for part in parts)
    for source, part in zip(sources, parts, strict=True):
        share = targets[part].sum(dtype=np.int64) / total
        log(f"Mix: {source.path} x {source.weight:g} -> {len(part):,} samples, {share:.1%} of the targets")
    return np.sort(np.concatenate(parts))

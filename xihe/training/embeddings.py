"""A new model's embeddings, from counting which token follows which.

Counting takes seconds, and gives tokens that are used alike similar vectors, which training would need hundreds of
updates to find. The vectors factorise the pairs' pointwise mutual information (PMI), as word2vec's do implicitly.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.dataset import Dataset
from xihe.model import XiheForCausalLM

MOST_TOKENS = 10_000_000  # that are counted
NORM = 2.0  # of each vector, where a random one has 1
NOISE = 0.1  # the share of its random start that a vector keeps, so that unseen tokens differ


def pair_information(data: Dataset, vocab_size: int) -> Tensor:
    """Sparse [vocabulary, vocabulary]: a smooth, positive PMI of each token and the one after it."""
    order = np.random.default_rng(0).permutation(len(data))
    counted = np.sort(order[: 1 + data.samples["length"][order].cumsum().searchsorted(MOST_TOKENS)])
    samples = (data[index][0] for index in counted)
    pairs, counts = np.unique(np.concatenate([ids[:-1] * vocab_size + ids[1:] for ids in samples]), return_counts=True)
    first, second = np.divmod(pairs, vocab_size)
    by_chance = np.bincount(first, counts)[first] * np.bincount(second, counts)[second] / counts.sum()
    values = torch.tensor(np.log1p(counts / by_chance / 3), dtype=torch.float32)
    indices = torch.tensor(np.stack([first, second]))
    return torch.sparse_coo_tensor(indices, values, (vocab_size,) * 2, is_coalesced=True, check_invariants=True)


def factorize(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Unit rows, [vocabulary, rank] each, such that left[a] . right[b] is high where matrix[a, b] is."""
    left, values, right = torch.svd_lowrank(matrix, q=min(rank + 16, len(matrix)), niter=3)
    is_used = [torch.sparse.sum(matrix, side).to_dense()[:, None] > 0 for side in (1, 0)]
    left, right = (
        F.pad(F.normalize((vectors * values**0.75)[:, :rank]) * used, (0, max(0, rank - len(values))))
        for vectors, used in zip((left, right), is_used, strict=True)
    )
    return left, right


@torch.no_grad()
def init_from_counts(model: XiheForCausalLM, data: Dataset) -> None:
    """A new model's blocks do nothing, so it then predicts from the last token alone, roughly as the counts would."""
    config = model.config
    pairs = pair_information(data, config.vocab_size)
    if model.lm_head:
        vectors = list(factorize(pairs, config.hidden_size))
        weights = [model.embed_tokens.weight, model.lm_head.weight]
        model.norm.weight.fill_(1 / NORM**2)
    else:
        # One vector has to hold both. The last norm's signs alternate, so a's logit for b is
        # (l + r)[a] . (l + r)[b] - (l - r)[a] . (l - r)[b], which is twice l[a] . r[b] + r[a] . l[b].
        left, right = factorize(pairs, config.hidden_size // 2)
        vectors, weights = [torch.stack([left - right, left + right], dim=2).flatten(1)], [model.embed_tokens.weight]
        model.norm.weight.div_(NORM)
    for weight, counted in zip(weights, vectors, strict=True):
        weight.copy_(NORM * F.normalize(F.normalize(counted) + NOISE * weight))

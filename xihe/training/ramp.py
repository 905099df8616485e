"""The length ramp: pretraining begins on short pieces of many samples, and ends on whole samples.

A new model learns from a few neighbouring tokens before it can use far ones. Short pieces cost it nothing then, and
they bring many more documents into each update.
"""

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np

from xihe.dataset import Dataset
from xihe.training.options import RunOptions
from xihe.training.updates import DatasetUpdates, Update

PHASES = {32: 0.3, 64: 0.55, 128: 0.8}  # a piece's tokens, and the share of the run at which that phase ends
MOST_TOKENS = 10_000_000  # a longer run has the ramp of a run of this many tokens
SPARE = 7  # a run of less than an epoch draws its pieces from up to this many times more samples


class RampUpdates(DatasetUpdates[Dataset]):
    """Each phase cuts the samples of its updates into pieces, and deals those out to the same updates.

    So an update has as many tokens as without the ramp, and each token is still a target once an epoch.
    """

    def __init__(self, train: Dataset, validation: Dataset, options: RunOptions) -> None:
        super().__init__(train, validation, options)
        self._dealt = lru_cache(2)(self._deal)

    def whole_steps(self) -> range:
        return range(self._phase_ends()[-1] + 1, self.plan.steps + 1)

    def _phase_ends(self) -> list[int]:
        """The first update is whole too, so that a batch too large for the memory fails at once."""
        plan = self.plan
        steps = min(plan.planned, MOST_TOKENS * plan.steps_per_epoch / self.summary["train"]["tokens"])
        shares = [share for length, share in PHASES.items() if length < plan.options.max_seq_len]
        return [1, *(max(1, int(share * steps)) for share in shares)] if shares else [0]

    def update(self, step: int) -> Update:
        plan = self.plan
        is_early = plan.position(step) <= max(PHASES.values()) * plan.steps  # --minutes may have shortened the run
        for phase, (after, end) in enumerate(pairwise(self._phase_ends())):
            if after < step <= end and is_early:
                before_epoch = step - 1 - (step - 1) % plan.steps_per_epoch
                steps = range(max(after, before_epoch) + 1, min(end, before_epoch + plan.steps_per_epoch) + 1)
                pieces, shares = self._dealt(phase, steps)
                mine = shares[steps.index(step)].tolist()
                batch_size = math.ceil(len(mine) * plan.options.batch_size / plan.global_batch_size)
                return self.update_of(step, pieces, mine, batch_size)
        return self.whole_update(step)

    def _deal(self, phase: int, steps: range) -> tuple[Dataset, list[np.ndarray]]:
        """The pieces for these steps, which lie in one epoch, and each step's share of them."""
        plan, length = self.plan, list(PHASES)[phase]
        own = [index for step in steps for index in plan.samples_of(step)]
        unreached = plan.order(0)[plan.planned * plan.global_batch_size :]
        spare = unreached[::-1][phase :: len(PHASES)][: SPARE * len(own)]
        pieces = self.train.select(np.concatenate([own, spare])).in_pieces(length)
        order = np.random.default_rng([plan.options.seed, phase, steps.start]).permutation(len(pieces))
        enough = 1 + pieces.samples["length"][order].cumsum().searchsorted(self.train.num_targets(own))
        return pieces, np.array_split(order[: max(enough, len(steps))], len(steps))

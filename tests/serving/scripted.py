"""A model whose words are the test's to choose."""

import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.support import random_model
from xihe.data.tokenizer import Tokenizer


class ScriptedModel:
    """Says `text` to everyone, and then stops. With no text, it says "a" for ever. Its cache holds the token ids."""

    def __init__(self, text=None, tokenizer=None):
        inner, self.tokenizer = random_model(), tokenizer or Tokenizer.load()
        self.new_cache, self.parameters, self.num_tokens = inner.new_cache, inner.parameters, self.tokenizer.vocab_size
        self.script = text and [*self.tokenizer.encode(text), self.tokenizer.special["<|im_end|>"]]
        self.passes, self.prompts, self.failure = 0, [], None

    def load(self, served):
        return self

    def __call__(self, input_ids, lengths, cache, logits_at):
        if self.failure:
            raise self.failure
        packing = cache.extend(lengths)
        cache.keys[0, packing.sample, 0, packing.positions, 0] = input_ids.float()
        places = zip(packing.sample[logits_at].tolist(), packing.positions[logits_at].tolist(), strict=True)
        tokens = [self.after(cache.keys[0, row, 0, : place + 1, 0].long().tolist()) for row, place in places]
        self.passes += 1
        if not self.script:
            time.sleep(0.01)
        return SimpleNamespace(logits=100 * F.one_hot(torch.tensor(tokens, dtype=torch.long), 6400))

    def after(self, sequence):
        script = self.script or self.tokenizer.encode("a") * 2
        said = max(count for count in range(len(script)) if not count or sequence[-count:] == script[:count])
        if not said:
            self.prompts.append(self.tokenizer.decode(sequence, show_control=True))
        return script[said]


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False

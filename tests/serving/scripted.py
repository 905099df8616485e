"""A model whose words are the test's to choose."""

import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.support import random_model
from xihe.data.tokenizer import Tokenizer


class ScriptedModel:
    """Says `text` once to a lone request, and then stops. With no text, it says "a" to everyone for ever."""

    def __init__(self, text=None):
        inner, self.tokenizer = random_model(), Tokenizer.load()
        self.new_cache, self.parameters, self.num_tokens = inner.new_cache, inner.parameters, 6400
        self.script = text and [*self.tokenizer.encode(text), self.tokenizer.special["<|im_end|>"]]
        self.said, self.prompts, self.failure = 0, [], None

    def load(self, served):
        return self

    def __call__(self, input_ids, lengths, cache, logits_at):
        if self.failure:
            raise self.failure
        if max(lengths) > 1:
            self.prompts.append(self.tokenizer.decode(input_ids.tolist(), show_control=True))
            self.said = 0
        if self.script:
            token = self.script[self.said]
        else:
            (token,) = self.tokenizer.encode("a")
            time.sleep(0.01)
        self.said += 1
        return SimpleNamespace(logits=100 * F.one_hot(torch.tensor([token] * len(logits_at)), 6400))


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False

"""P-tuning (Liu et al., 2021): prompt tuning, with a small encoder between the trained embeddings and the model."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.adapters.adapter import VirtualTokens
from xihe.adapters.prompt import Prompted
from xihe.base.flags import option
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM

# The embeddings learn best at a rate that would wreck the encoder. Stored this much smaller, each of Adam's steps
# moves them this much further.
GAIN = 32


class EncodedPrompt(Prompted):
    def __init__(self, base: XiheForCausalLM, first_tokens: Tensor, width: int) -> None:
        super().__init__(base, first_tokens)
        self.embeddings.data /= GAIN
        hidden = self.embeddings.size(1)
        self.lstm = nn.LSTM(hidden, width, bidirectional=True)  # lets each virtual token depend on the others
        output = nn.Linear(width, hidden, bias=False)
        nn.init.zeros_(output.weight)  # the encoder adds to the embeddings, and at first adds nothing
        self.mlp = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), output)

    def prompt(self) -> Tensor:
        with torch.autocast(self.embeddings.device.type, enabled=False):  # it is tiny, and LSTMs lack bf16 kernels
            # Normalised, or the LSTM's biases would drown them and make every token alike.
            encoded, _ = self.lstm(F.rms_norm(self.embeddings, self.embeddings.shape[1:]))
            return GAIN * self.embeddings + self.mlp(encoded)


@dataclass(kw_only=True)
class PTuning(VirtualTokens):
    title = "PTuning"
    encoder_hidden_size: int = option(128, "width of the prompt's encoder", at_least=1, at_most=4096)

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        return EncodedPrompt(model, self.first_tokens(tokenizer), self.encoder_hidden_size)

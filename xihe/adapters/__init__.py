"""Parameter-efficient fine-tuning, written by hand: one file a method."""

from typing import Literal

from xihe.adapters.adapter import Adapter
from xihe.adapters.bitfit import BitFit
from xihe.adapters.ia3 import IA3
from xihe.adapters.lora import LoRA
from xihe.adapters.prefix import PrefixTuning
from xihe.adapters.prompt import PromptTuning
from xihe.adapters.ptuning import PTuning
from xihe.adapters.qlora import QLoRA

Method = Literal["lora", "qlora", "bitfit", "ia3", "prompt", "ptuning", "prefix"]
_KINDS: list[type[Adapter]] = [LoRA, QLoRA, BitFit, IA3, PromptTuning, PTuning, PrefixTuning]
METHODS = {kind.title.lower(): kind for kind in _KINDS}

"""Our shapes and weights as stock transformers models."""

from typing import Any

import torch
import transformers

from xihe.adapters.lora import LoRA
from xihe.base.devices import choose_device
from xihe.convert.families import choose_shell, to_hf_config, to_hf_tensors
from xihe.model import XiheConfig
from xihe.store.checkpoint import Checkpoint


def stock_device(name: str) -> torch.device:
    device = choose_device(name)
    torch.backends.cuda.enable_cudnn_sdp(torch.backends.cuda.flash_sdp_enabled())  # choose_device turned it off
    return device


def new_model(shape: XiheConfig, context: int, attention: str = "sdpa", **settings: Any) -> Any:
    """With transformers' own initialisation."""
    stock = to_hf_config(choose_shell("auto", shape), shape, context, "float32")
    config = transformers.AutoConfig.for_model(**stock, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def stock_with_weights(source: Checkpoint, **settings: Any) -> Any:
    ours = source.load()
    model = new_model(ours.config, source.facts().max_seq_len, **settings)
    tensors = to_hf_tensors(choose_shell("auto", ours.config), ours.config, ours.state_dict())
    model.load_state_dict(tensors | {"lm_head.weight": ours.head_weight})
    return model


def with_lora(model: Any, dtype: torch.dtype) -> Any:
    """With our default settings, on a base in the precision of training."""
    import peft

    ours = LoRA()
    config = peft.LoraConfig(r=ours.lora_rank, lora_alpha=ours.lora_alpha, target_modules=ours.targets)
    return peft.get_peft_model(model.to(dtype), config)


def stock_tokenizer(source: Checkpoint) -> Any:
    end = "<|endoftext|>"
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(source.tokenizer_path), eos_token=end, pad_token=end)

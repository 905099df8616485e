"""peft's methods, set up for the model at hand."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from xihe.adapters.adapter import VIRTUAL_TOKEN_TEXT, VirtualTokenSettings
from xihe.adapters.lora import LoRASettings
from xihe.adapters.projections import PROJECTIONS
from xihe.base.errors import UserError
from xihe.base.flags import option

LEARNING_RATES = {
    "lora": 5e-4,
    "qlora": 5e-4,
    "ia3": 2e-2,
    "ln_tuning": 5e-3,
    "prompt": 0.1,
    "p_tuning": 1e-3,
    "prefix": 0.2,
}


@dataclass(kw_only=True)
class MethodOptions(VirtualTokenSettings, LoRASettings):
    peft_method: Literal["lora", "qlora", "ia3", "ln_tuning", "prompt", "p_tuning", "prefix"] = option(
        "lora", "peft's method", alias="method"
    )


def _config(model: Any, options: MethodOptions, model_path: str) -> Any:
    import peft

    names = {name.rpartition(".")[2]: type(module).__name__ for name, module in model.named_modules()}
    like_llama = names.keys() >= {"k_proj", "v_proj"}  # otherwise peft's own tables know where to attach
    virtual = {"task_type": "CAUSAL_LM", "num_virtual_tokens": options.num_virtual_tokens}
    match options.peft_method:
        case "lora" | "qlora":
            # By name, because "all-linear" would adapt a MoE's router as well.
            targets = options.named_targets() or (list(PROJECTIONS) if like_llama else "all-linear")
            if unknown := set(options.named_targets()) - names.keys():  # peft minds only if none is found
                raise UserError(f"--target_modules: {model_path} has no module named {min(unknown)}")
            size = {"r": options.lora_rank, "lora_alpha": options.lora_alpha, "lora_dropout": options.lora_dropout}
            return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **size)
        case "ia3":
            places = {"target_modules": ["k_proj", "v_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
            return peft.IA3Config(task_type="CAUSAL_LM", **(places if like_llama else {}))
        case "ln_tuning":
            norms = [name for name, kind in names.items() if kind.endswith("Norm")]
            return peft.LNTuningConfig(task_type="CAUSAL_LM", target_modules=norms)
        case "prompt":
            text = {"prompt_tuning_init_text": VIRTUAL_TOKEN_TEXT, "tokenizer_name_or_path": model_path}
            return peft.PromptTuningConfig(prompt_tuning_init="TEXT", **text, **virtual)
        case "p_tuning":
            return peft.PromptEncoderConfig(encoder_hidden_size=128, **virtual)
        case "prefix":
            return peft.PrefixTuningConfig(**virtual)


def adapt(model: Any, tokenizer: Any, options: MethodOptions, model_path: str) -> Any:
    import peft

    warnings.filterwarnings("ignore", "Unsupported layer type .*Norm")  # LN tuning says so of every RMSNorm, and works
    try:
        model = peft.get_peft_model(model, _config(model, options, model_path))
    except ValueError as error:
        raise UserError(f"peft cannot apply {options.peft_method} to {model_path} with these flags: {error}") from None
    if Path(model_path).is_dir():  # so that the adapter finds its base from any folder
        model.peft_config["default"].base_model_name_or_path = str(Path(model_path).resolve())
    if (
        options.peft_method == "prefix"
    ):  # from the keys and values of real text: random ones would first derail the model
        count = options.num_virtual_tokens
        peft.initialize_kv_prefix_from_text(
            model, tokenizer, text=VIRTUAL_TOKEN_TEXT * count, use_chat_template=False, max_length=count
        )
    for weight in model.parameters():
        if weight.requires_grad:  # half precision would round small updates away
            weight.data = weight.data.to(torch.float32)
    return model

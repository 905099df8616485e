"""A LoRA to and from peft's format. An export has it beside its base, which is the layout that vLLM mounts."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xihe.adapters.lora import LoRA
from xihe.adapters.projections import PROJECTIONS, plain_weights
from xihe.base.errors import UserError
from xihe.base.files import write_json
from xihe.convert.families import empty_shared_experts, one_tensor_per_expert, stack_experts, write_safetensors
from xihe.convert.verify import compare_logits, probe, reload
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM
from xihe.store.peft_metadata import base_fingerprint, write_peft_metadata
from xihe.store.weights import load_trained_weights, trained_weights

SUBFOLDER = "adapter"  # beside config.json, transformers would load it unasked


class UnmergedLoRA:
    def __init__(self, adapted: XiheForCausalLM, lora: LoRA, shell: str) -> None:
        if shell in ("xihe", "gguf"):
            raise UserError("--no-merge is for the stock shells, which peft and vLLM know. Merge, or use --shell auto")
        if adapted.config.use_moe and ("gate_proj" in lora.targets) != ("up_proj" in lora.targets):
            raise UserError("peft fuses the experts' gate_proj and up_proj, and cannot adapt one alone. Merge instead")
        self.adapted, self.lora = adapted, lora

    def _tensors(self) -> dict[str, Tensor]:
        rank = self.lora.lora_rank
        tensors = one_tensor_per_expert({name: w.detach() for name, w in trained_weights(self.adapted).items()})
        for name, weight in empty_shared_experts(self.adapted.config).items():  # peft would invent what is missing
            if (stem := name.removesuffix(".weight")).endswith(tuple(self.lora.targets)):
                tensors |= {f"{stem}.A": torch.zeros(rank, weight.size(1)), f"{stem}.B": torch.zeros(len(weight), rank)}
        return {f"base_model.model.model.{name[:-1]}lora_{name[-1]}.weight": tensor for name, tensor in tensors.items()}

    def write(self, draft: Path, base_folder: Path) -> None:
        """Into `draft`, which holds the base and is about to become `base_folder`."""
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(base_folder),
            "r": self.lora.lora_rank,
            "lora_alpha": self.lora.lora_alpha,
            "lora_dropout": 0.0,
            "target_modules": self.lora.targets,
            "bias": "none",
        }
        write_json(draft / SUBFOLDER / "adapter_config.json", settings)
        write_peft_metadata(draft / SUBFOLDER, {"base_fingerprint": base_fingerprint(draft)})
        write_safetensors(self._tensors(), draft / SUBFOLDER / "adapter_model.safetensors")

    @torch.no_grad()
    def verify(self, draft: Path, base: XiheForCausalLM, tokenizer: Tokenizer, context: int) -> float:
        """Load it with peft. `base` is the exported one, perhaps rounded, and has the update added to it here."""
        from peft import PeftModel

        merged, unmerged = plain_weights(self.adapted, merge=True), plain_weights(self.adapted, merge=False)
        base.load_state_dict({name: w + (merged[name] - unmerged[name]) for name, w in base.state_dict().items()})
        exported = PeftModel.from_pretrained(reload(draft), draft / SUBFOLDER, torch_device="cpu")
        ids = probe(tokenizer, context)
        return compare_logits(exported, base, ids)


_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "layer_replication")


def attach_peft_lora(
    base: XiheForCausalLM, tokenizer: Tokenizer, settings: dict[str, Any], theirs: dict[str, Tensor]
) -> tuple[LoRA, XiheForCausalLM]:
    """From adapter_config.json and the adapter's tensors. A ValueError names what a native LoRA cannot express."""
    if settings.get("peft_type") != "LORA":
        raise ValueError(f"it is a {settings.get('peft_type')} adapter, and only LoRA can be imported")
    if feature := next((name for name in _UNSUPPORTED if settings.get(name)), None):
        raise ValueError(f"it uses {feature}. Merge it with peft, and import the result")
    tensors = {}
    for name, tensor in theirs.items():
        found = re.fullmatch(r"base_model\.model\.model\.(.*\.(\w+))\.lora_([AB])\.weight", name)
        if not found or found[2] not in PROJECTIONS:
            raise ValueError(f"it trains {name}, which is not a projection's LoRA. Merge it with peft, and import that")
        if ".shared_expert." not in name or base.config.num_shared_experts:  # or else it is an export's zeros
            tensors[f"{found[1]}.{found[3]}"] = tensor
    rank, targets = settings["r"], {name.split(".")[-2] for name in tensors}
    alpha = settings["lora_alpha"] * (rank**0.5 if settings.get("use_rslora") else 1)
    lora = LoRA(lora_rank=rank, lora_alpha=float(alpha), target_modules=",".join(sorted(targets)))
    adapted = lora.apply(base, tokenizer)
    # peft may adapt only some layers. In the others, a new LoRA's B of zeros changes nothing.
    load_trained_weights(adapted, trained_weights(adapted) | stack_experts(tensors))
    return lora, adapted

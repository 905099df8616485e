"""A LoRA in peft's format, beside its exported base. vLLM mounts this layout."""

from pathlib import Path

import torch
from torch import Tensor

from xihe.adapters.lora import LoRA
from xihe.adapters.projections import plain_weights
from xihe.base.errors import UserError
from xihe.base.files import write_json
from xihe.convert.shells import empty_shared_experts, one_tensor_per_expert, write_safetensors
from xihe.convert.verify import compare_logits, reload
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM
from xihe.store.peft_metadata import base_fingerprint, write_peft_metadata
from xihe.store.weights import trained_weights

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

    def verify(self, draft: Path, base: XiheForCausalLM, tokenizer: Tokenizer, context: int) -> float:
        """Load it with peft. `base` is the exported one, perhaps rounded, and has the update added to it here."""
        from peft import PeftModel

        merged, unmerged = plain_weights(self.adapted, merge=True), plain_weights(self.adapted, merge=False)
        base.load_state_dict({name: w + (merged[name] - unmerged[name]) for name, w in base.state_dict().items()})
        exported = PeftModel.from_pretrained(reload(draft, remote_code=False)[0], draft / SUBFOLDER, torch_device="cpu")
        return compare_logits(exported, base, tokenizer, context)[0]

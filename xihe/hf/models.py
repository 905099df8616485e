"""Loading a Hugging Face model, from a folder or the hub, with or without a peft adapter."""

import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version

from xihe.base.console import is_main_process, log
from xihe.base.errors import UserError
from xihe.convert.source import ADAPTER_CONFIG, base_of, opening
from xihe.convert.tokenizer import from_transformers
from xihe.data.tokenizer import Tokenizer
from xihe.hf.wrapper import HFModel
from xihe.objectives.distillation import Teacher
from xihe.store.peft_metadata import base_fingerprint, check_weights, read_peft_metadata

if Version(transformers.__version__) < Version("5.27"):
    raise UserError(
        'this needs transformers 5.27 or newer. Install it with: python -m pip install "transformers>=5.27"'
    )


def load_their_tokenizer(name: str) -> Any:
    if Path(name).is_file():
        raise UserError(
            f"{name} is a file, but a Hugging Face folder is needed. convert_model.py makes one from a role"
        )
    if (Path(name) / ADAPTER_CONFIG).exists():
        raise UserError(f"{name} is an adapter, but a whole model is needed here. Name its base")
    with opening(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _tokenizer(name: str, theirs: Any = None) -> tuple[Tokenizer, bool]:
    """Ours, and whether it has a chat format that the model's folder knows too."""
    theirs = load_their_tokenizer(name) if theirs is None else theirs
    with opening(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        has_own = transformers.utils.has_file(name, "generation_config.json")
        settings = transformers.GenerationConfig.from_pretrained(name) if has_own else config
        tokenizer, is_chat = from_transformers(theirs, settings.eos_token_id)
    return tokenizer, is_chat or not tokenizer.chat_format


def load_tokenizer(name: str, theirs: Any = None) -> Tokenizer:
    """`theirs` is what `load_their_tokenizer` gave, if the caller needs that too."""
    tokenizer, is_chat = _tokenizer(name, theirs)
    if not is_chat:
        raise UserError(f"{name} has no chat template. Choose a chat model, or tune this one after import_model.py")
    return tokenizer


def load_model(name: str, device: torch.device, dtype: torch.dtype, four_bit: bool = False) -> Any:
    if not is_main_process() or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    check_weights(Path(name))
    quantized = {}
    if four_bit:
        import bitsandbytes  # noqa: F401  # so that its absence is reported as any other

        quantized["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    with opening(name):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map=str(device), trust_remote_code=False, output_loading_info=True, **quantized
        )
    if missing := sorted(loading["missing_keys"]):  # transformers would fill them with random numbers
        raise UserError(f"{name} is incomplete: it lacks {missing[0]}")
    for layer in model.modules():
        # On some CPUs, bitsandbytes would repack a layer for bf16 inference at its first validation, and for good.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def load_for_inference(
    name: str, adapter: Path | None, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[HFModel, Tokenizer, bool]:
    """`name` is a model, or an adapter's folder, which names its base. Also says whether it answers chats."""
    if adapter and not (adapter / ADAPTER_CONFIG).exists():
        raise UserError(f"{adapter} is not a peft adapter's folder. A .pth adapter goes with --save_dir instead")
    metadata = read_peft_metadata(adapter or Path(name))
    wanted = metadata.get("base_fingerprint")
    if adapter is None and (Path(name) / ADAPTER_CONFIG).exists():
        adapter, name = Path(name), base_of(Path(name))
    elif adapter is None and (Path(name) / "adapter" / ADAPTER_CONFIG).exists():
        log(f"This is the base alone. For its adapter, use --model_path {Path(name) / 'adapter'}")
    if wanted and base_fingerprint(name) != wanted:
        raise UserError(
            f"{name} does not hold the weights that {adapter} was trained on. They were moved, or exported over "
            f"(see out/replaced/).\nUse: --model_path THE_RIGHT_BASE --adapter_path {adapter}"
        )
    tokenizer, is_chat = _tokenizer(name)
    model = load_model(name, device, dtype, metadata.get("four_bit", False))
    if adapter:
        from peft import PeftModel

        check_weights(adapter)
        with opening(str(adapter)), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # it is for another architecture
            model = PeftModel.from_pretrained(model, adapter, torch_device=str(device))
    return HFModel(model.eval(), tokenizer.vocab_size), tokenizer, is_chat


def load_teacher(name: str, device: torch.device, dtype: torch.dtype, four_bit: bool) -> Teacher:
    tokenizer, model = load_tokenizer(name), HFModel(load_model(name, device, dtype, four_bit).eval())
    with torch.no_grad():  # the head is applied apart, in chunks, which is right only if nothing follows it
        ids, at = torch.arange(100, 108, device=device), torch.arange(8, device=device)
        apart, together = model.head(model.hidden_states(ids, [8], at=at)[0]), model(ids, [8], logits_at=at).logits
        if not torch.allclose(apart.float(), together.float()):
            raise UserError(f"{name} rescales its logits, which is not supported. Use it with distill_generate.py")
    weights = f"{base_fingerprint(name) or name}{', 4-bit' * four_bit}"
    return Teacher(model, Path(name).name, weights, tokenizer, model.context)

"""Loading a Hugging Face model, from a folder or the hub, with or without a peft adapter."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xihe.console import is_main_process, log
from xihe.devices import choose_dtype
from xihe.errors import UserError
from xihe.files import read_json
from xihe.hf.notes import base_fingerprint, read_notes
from xihe.hf.template import TemplateTokenizer

ADAPTER_CONFIG = "adapter_config.json"

if Version(transformers.__version__) < Version("5.27"):
    raise UserError(
        'this needs transformers 5.27 or newer. Install it with: python -m pip install "transformers>=5.27"'
    )


@contextmanager
def _opening(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"{name}: no such folder (looked from {Path.cwd()})")
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each backend has its own kinds
        reason = " ".join(str(error).split())[:400]
        raise UserError(f"{name} cannot be loaded from a folder or the Hugging Face hub: {reason}") from None


def load_tokenizer(name: str) -> TemplateTokenizer:
    if Path(name).is_file():
        raise UserError(
            f"{name} is a file, but a Hugging Face folder is needed. convert_model.py makes one from a role"
        )
    if (Path(name) / ADAPTER_CONFIG).exists():
        raise UserError(f"{name} is an adapter, but a whole model is needed here. Name its base")
    with _opening(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        has_own = transformers.utils.has_file(name, "generation_config.json")
        settings = transformers.GenerationConfig.from_pretrained(name) if has_own else config
        ends = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        return TemplateTokenizer(tokenizer, sorted({*ends, tokenizer.eos_token_id} - {None}))


def load_model(name: str, device: torch.device, dtype: torch.dtype, four_bit: bool = False) -> Any:
    if not is_main_process() or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    quantized = {}
    if four_bit:
        import bitsandbytes  # noqa: F401  # so that its absence is reported as any other

        quantized["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    with _opening(name):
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


def context_of(model: Any) -> int:
    return min(getattr(model.config, "max_position_embeddings", 2048), 32768)


class ForeignDecoder:
    """Lets xihe/inference decode with a transformers or peft model. Prompts are padded on the left."""

    def __init__(self, model: Any) -> None:
        self.model, self.context = model.eval(), context_of(model)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

    def new_cache(self, rows: int, capacity: int) -> SimpleNamespace:
        return SimpleNamespace(theirs=None, rows=list(range(rows)), mask=None)

    def __call__(self, input_ids: Tensor, lengths: Sequence[int], cache: SimpleNamespace, logits_at: Tensor) -> Any:
        """First every row's prompt; then one token of each row that has not finished."""
        model, new = self.model, [ids for ids in input_ids.split(list(lengths)) if len(ids)]
        ids, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left") for rows in (new, list(map(torch.ones_like, new)))
        )
        if cache.theirs is not None:
            # peft puts its virtual tokens before whatever it is given, so only the first call goes through it.
            model = model.get_base_model() if hasattr(model, "get_base_model") else model
            going = [place for place, row in enumerate(cache.rows) if lengths[row]]
            if len(going) < len(cache.rows):
                cache.theirs.reorder_cache(torch.tensor(going, device=ids.device))
            cache.rows, mask = [cache.rows[place] for place in going], torch.cat([cache.mask[going], mask], dim=1)
        inputs = {"input_ids": ids, "cache": cache.theirs, "use_cache": True, "logits_to_keep": 1}
        if len(lengths) > 1:
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]}
        output = model(**inputs)
        cache.theirs, cache.mask = output.cache, mask
        return SimpleNamespace(logits=output.logits[:, -1])


def _base_of(adapter: Path, wanted: str | None) -> str:
    """An export's adapter lies inside its base, wherever that has been moved to."""
    if wanted and base_fingerprint(adapter.resolve().parent) == wanted:
        return str(adapter.resolve().parent)
    with _opening(str(adapter)):
        return read_json(adapter / ADAPTER_CONFIG)["base_model_name_or_path"]


def open_for_chat(name: str, adapter: Path | None, device: torch.device) -> tuple[ForeignDecoder, TemplateTokenizer]:
    """`name` is a model, or an adapter's folder, which names its base."""
    if adapter and not (adapter / ADAPTER_CONFIG).exists():
        raise UserError(f"{adapter} is not a peft adapter's folder. A .pth adapter goes with --save_dir instead")
    notes = read_notes(adapter or Path(name))
    wanted = notes.get("base_fingerprint")
    if adapter is None and (Path(name) / ADAPTER_CONFIG).exists():
        adapter, name = Path(name), _base_of(Path(name), wanted)
    elif adapter is None and (Path(name) / "adapter" / ADAPTER_CONFIG).exists():
        log(f"This is the base alone. For its adapter, use --model_path {Path(name) / 'adapter'}")
    if wanted and base_fingerprint(name) != wanted:
        raise UserError(
            f"{name} does not hold the weights that {adapter} was trained on. They were moved, or exported over "
            f"(see out/replaced/).\nUse: --model_path THE_RIGHT_BASE --adapter_path {adapter}"
        )
    tokenizer = load_tokenizer(name)
    model = load_model(name, device, choose_dtype("auto", device), notes.get("four_bit", False))
    if adapter:
        from peft import PeftModel

        with _opening(str(adapter)), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # it is for another architecture
            model = PeftModel.from_pretrained(model, adapter, torch_device=str(device))
    return ForeignDecoder(model), tokenizer

"""The stage that lora_sft.py and its six siblings share: full_sft.py's recipe, with the model frozen."""

from dataclasses import dataclass
from typing import Literal

import torch

from xihe.adapters.adapter import Adapter
from xihe.adapters.qlora import QLoRA
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.dataset import train_and_validation
from xihe.model import XiheForCausalLM
from xihe.store.adapter import NewAdapter
from xihe.store.artifact import check_name
from xihe.store.checkpoint import Checkpoint
from xihe.store.weights import Fingerprint
from xihe.training.loop import fit
from xihe.training.objective import next_token_loss
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import Stage, find_start
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class AdapterOptions(FinetuneOptions):
    may_change_on_resume = FinetuneOptions.may_change_on_resume | {"adapter_name"}

    usual_start = "Instruct"

    init_from: str = option("", "role to adapt; it stays as it is (default: Instruct, or else the imported weights)")
    optimizer: Literal["muon", "adamw"] = option("adamw", "an adapter has no hidden matrices, so both mean AdamW")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parallel == "fsdp":
            raise UserError("--parallel fsdp is for stages that train all weights. An adapter is small: use ddp")


def adapter_stage(
    adapter: Adapter, name: str, start: Checkpoint, options: FinetuneOptions, dtype: torch.dtype
) -> tuple[XiheForCausalLM, Stage]:
    """The frozen model with a new adapter, and the stage that writes that adapter."""
    tokenizer, fingerprint = start.tokenizer(), Fingerprint()
    base = start.load(options.dropout, options.rope_theta, dtype, isinstance(adapter, QLoRA), fingerprint)
    stage = Stage(NewAdapter.on(start, adapter, name, str(fingerprint)), tokenizer, start, start.run_dir)
    torch.manual_seed(options.seed)
    return adapter.apply(base, tokenizer), stage


def tune_adapter(adapter: Adapter, name: str, options: AdapterOptions) -> RunResult:
    check_name(name)
    start, options = find_start(options)
    train, validation = train_and_validation("chat", start.tokenizer(), options)
    dtype = choose_dtype(options.dtype, choose_device(options.device), start.config().hidden_size)
    model, stage = adapter_stage(adapter, name, start, options, dtype)
    return fit(model, DatasetUpdates(train, validation, options), next_token_loss, options, stage, dtype)

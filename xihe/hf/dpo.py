"""trl's DPOTrainer, fed with our tokens."""

from collections.abc import Callable
from typing import Any

import datasets
import transformers
import trl
from trl.trainer.dpo_trainer import DataCollatorForPreference

from xihe.dataset import Pairs
from xihe.hf.trainer import on_one_card
from xihe.objectives.dpo import DPO


class TokenizedDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """Already tokenized, so that the same pairs are kept and a typed marker stays text."""
        return dataset

    def _send_telemetry(self) -> None:
        """Training reports to no one."""

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """It would be left among the run's records at every save."""


def as_trl_row(pairs: Pairs, index: int) -> dict[str, list[int]]:
    (chosen, is_target), (rejected, _) = pairs.chosen[index], pairs.rejected[index]
    start = int(is_target.argmax())
    parts = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
    return {name: tokens.tolist() for name, tokens in parts.items()}


def dpo_trainer(pairs: Pairs, reference: Any, tokenizer: Any, dpo: DPO) -> Callable[..., Any]:
    collate = DataCollatorForPreference(pad_token_id=0)
    settings = {
        "beta": dpo.beta,
        "loss_type": ["sigmoid_norm" if dpo.length_normalize else "sigmoid"],
        "max_length": None,  # pairs that do not fit are gone already
        "router_aux_loss_coef": 0.0,  # trl would add it to the loss that it reports
    }

    def build(arguments: dict[str, Any], **parts: Any) -> transformers.Trainer:
        return TokenizedDPOTrainer(
            args=on_one_card(trl.DPOConfig(**arguments, **settings)),
            ref_model=reference,
            processing_class=tokenizer,
            train_dataset=datasets.Dataset.from_dict({"index": range(len(pairs))}),
            data_collator=lambda rows: collate([as_trl_row(pairs, row["index"]) for row in rows]),
            **parts,
        )

    return build

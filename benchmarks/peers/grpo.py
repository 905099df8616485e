"""Train a LoRA with trl's GRPOTrainer, on our prompts."""

import runpy
from dataclasses import dataclass, replace
from typing import Any

import datasets
from trl import GRPOConfig, GRPOTrainer

import grpo
from benchmarks.peers.models import stock_tokenizer, stock_with_weights, with_lora
from benchmarks.peers.trainer import PeerFlags, arguments, train
from xihe.base.cli import run
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.flags import option
from xihe.objectives.rollouts import train_and_validation_prompts
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(PeerFlags, grpo.Options):
    answers_per_pass: int = option(8, "in training; all of an update's are generated together")


class Trainer(GRPOTrainer):
    def _generate_single_turn(self, *arguments: Any) -> Any:
        """SDPA generates faster, also on a CPU where it trains slower."""
        model: Any = self.model
        for_training = model.config._attn_implementation
        model.set_attn_implementation("sdpa")
        answers = super()._generate_single_turn(*arguments)
        model.set_attn_implementation(for_training)
        return answers


def main(options: Options) -> None:
    source, options = find_start(options)
    ours, tokenizer = source.tokenizer(), stock_tokenizer(source)
    tokenizer.eos_token = ours.token(ours.stop_ids[0])
    model = stock_with_weights(source, attention=options.attention)
    model = with_lora(model, choose_dtype(options.dtype, choose_device(options.device)))
    prompts, _ = train_and_validation_prompts(options, ours, True, options.max_new_tokens)
    rows = datasets.Dataset.from_dict({"prompt": [ours.decode(one.tokens, show_control=True) for one in prompts]})
    file, _, name = options.reward_names[0].rpartition(":")
    args = arguments(
        GRPOConfig,
        replace(options, batch_size=options.answers_per_pass),
        gradient_accumulation_steps=options.batch_size * options.num_generations // options.answers_per_pass,
        num_generations=options.num_generations,
        max_completion_length=options.max_new_tokens,
        gradient_checkpointing=False,
    )
    train(Trainer(model, runpy.run_path(file)[name], args, rows, processing_class=tokenizer))


if __name__ == "__main__":
    run(main, Options)

"""Train a model on its own answers and their rewards, by GRPO."""

from dataclasses import dataclass, replace

from xihe.adapters.lora import LoRA
from xihe.base.cli import run
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.flags import option, option_by_origin
from xihe.objectives.grpo import GRPO, GroupUpdates
from xihe.objectives.rollouts import Policy, train_and_validation_prompts
from xihe.scoring.rewards import Reward, RewardOptions
from xihe.training.adapter_sft import adapter_stage
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.run import BestMetric, RunResult
from xihe.training.stage import find_start, stage_from


@dataclass(kw_only=True)
class Options(RewardOptions, LoRA, FinetuneOptions):
    usual_start, needs_answers = "Instruct", False

    init_from: str = option("", "role to start from (default: Instruct, or else the imported weights)")
    save_as: str = option("GRPO", "role to write; a LoRA is named LoRA-GRPO", alias="adapter_name")
    lora: bool = option_by_origin(False, True, "train a LoRA, and not all the weights")
    num_generations: int = option(8, "answers to each question", at_least=2, at_most=1024)
    max_new_tokens: int = option(
        128, "longest answer; one that is cut off earns nothing", alias="max_completion_length", at_least=1
    )
    temperature: float = option(1.0, "of the answers", above=0)
    beta: float = option(0.0, "weight of the KL from the starting model; above 0, a copy of it is kept", at_least=0)
    batch_size: int = option(8, "questions per batch, on each rank", at_least=1)
    learning_rate: float = option_by_origin(3e-5, 1e-5, "peak learning rate; a LoRA's default is 3e-4", above=0)
    save_interval: int = option(25, "batches between saves", at_least=1)
    log_interval: int = option(5, "batches between log lines", at_least=1)


def main(options: Options) -> RunResult:
    given_rate = options.learning_rate
    start, options = find_start(options, options.save_as)
    if options.lora:
        options = replace(options, learning_rate=given_rate or 3e-4)
    tokenizer, is_chat, device = start.tokenizer(), start.facts().chat, choose_device(options.device)
    data = train_and_validation_prompts(options, tokenizer, is_chat, options.max_new_tokens, options.has_own_reward)
    reward = Reward(options, [prompt.question for prompts in data for prompt in prompts])
    dtype = choose_dtype(options.dtype, device, start.config().hidden_size)
    if options.lora:
        model, stage = adapter_stage(options, options.save_as, start, options, dtype)
    elif any(getattr(options, name) != default for name, default in vars(LoRA()).items()):
        raise UserError("this run would train all the weights. For a LoRA's flags to count, add --lora")
    else:
        start, stage = stage_from(start, options.save_as)
        model = start.load(options.dropout, options.rope_theta)
    reference = start.load(rope_theta=options.rope_theta, dtype=dtype).to(device) if options.beta else None
    policy = Policy(
        model, tokenizer, is_chat, dtype, options.max_new_tokens, options.temperature, options.num_generations
    )
    source = GroupUpdates(reward, options.beta > 0, policy, *data, options, stage.target)
    stage = replace(stage, best=BestMetric("reward", greater_is_better=True))
    return fit(model, source, GRPO(options.temperature, options.beta, reference), options, stage, dtype)


if __name__ == "__main__":
    run(main, Options)

"""Train a new model from random weights to predict the next token of your documents."""

from dataclasses import dataclass, fields

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import train_and_validation
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.checkpoint import Checkpoint
from xihe.training.loop import fit
from xihe.training.objective import next_token_loss
from xihe.training.options import TrainOptions
from xihe.training.run import RunResult
from xihe.training.stage import Stage
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(TrainOptions):
    model_name: str | None = option(None, "a name for the model (default: from its size, such as Xihe-106M)")
    save_as: str = option("Base", "role to write")
    hidden_size: int = option(XiheConfig.hidden_size, "width of the model", at_most=32768)
    num_hidden_layers: int = option(XiheConfig.num_hidden_layers, "number of blocks", at_most=1024)
    num_attention_heads: int = option(XiheConfig.num_attention_heads, "query heads")
    num_key_value_heads: int = option(XiheConfig.num_key_value_heads, "key and value heads, each shared by a group")
    intermediate_size: int | None = option(None, "width of each MLP (default: about 8/3 of hidden_size)", at_least=1)
    use_moe: bool = option(False, "make each MLP a mixture of experts")
    num_routed_experts: int = option(XiheConfig.num_routed_experts, "experts that the router chooses among")
    num_shared_experts: int = option(XiheConfig.num_shared_experts, "experts that every token goes through")
    num_experts_per_topk: int = option(XiheConfig.num_experts_per_topk, "routed experts per token")
    norm_topk_prob: bool = option(True, "make the chosen experts' weights sum to 1; always off for top-1")


def new_config(options: Options, vocab_size: int) -> XiheConfig:
    given = {field.name: getattr(options, field.name, None) for field in fields(XiheConfig)}
    try:
        return XiheConfig(vocab_size=vocab_size, **{name: value for name, value in given.items() if value is not None})
    except ValueError as error:
        raise UserError(f"this shape cannot be built: {error}") from None


def name_by_size(model: XiheForCausalLM) -> str:
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    size = f"{millions:.0f}M" if millions >= 1 else f"{millions * 1000:.0f}K"
    return f"Xihe-{size}-MoE" if model.config.use_moe else f"Xihe-{size}"


def main(options: Options) -> RunResult:
    tokenizer = Tokenizer.load(options.tokenizer_path)
    config = new_config(options, tokenizer.vocab_size)
    log("Starting from random weights")
    train, validation = train_and_validation("text", tokenizer, options)
    torch.manual_seed(options.seed)
    model = XiheForCausalLM(config)
    target = Checkpoint(options.save_dir, options.model_name or name_by_size(model), options.save_as)
    return fit(model, DatasetUpdates(train, validation, options), next_token_loss, options, Stage(target, tokenizer))


if __name__ == "__main__":
    run(main, Options)

"""Load an export as a stranger would, and hold it against the native model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xihe.base.errors import UserError
from xihe.data.messages import parse_chat
from xihe.data.records import Turn
from xihe.data.tokenizer import Tokenizer
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.model import XiheForCausalLM

LOGIT_TOLERANCE = 1e-3  # fp32 rounding is near 1e-5; a wrong setting or tensor is far above
_TEXTS = ["你好，世界！龘🙂 It's 2,048.5  km,\n\n\tisn't it? ", "café cafe\u0301 ＡＢＣ <think>x</think>"]
_CHATS = [
    [Turn("user", "你是谁？")],
    [Turn("system", "Be brief."), Turn("user", _TEXTS[0]), Turn("assistant", _TEXTS[1]), Turn("user", "Why?")],
]
_WITH_TOOLS: dict[str, Any] = {
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "messages": [
        {"role": "user", "content": "冷吗？"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "北京"}}}]},
        {"role": "tool", "content": "-3"},
        {"role": "assistant", "reasoning_content": "Below zero.", "content": "冷。"},
    ],
}


@dataclass(frozen=True)
class Agreement:
    logit_difference: float
    tokens: int
    stopped: int  # how many of the greedy replies ended on a stop token
    with_adapter: float | None = None  # the largest logit difference once peft has loaded an unmerged LoRA

    def __str__(self) -> str:
        return (
            f"largest logit difference {self.logit_difference:.1e} over {self.tokens} tokens; same token ids, "
            f"stop tokens and greedy replies ({self.stopped} of 2 stopped within the limit)"
        ) + ("" if self.with_adapter is None else f"; with the adapter, logits differ by {self.with_adapter:.1e}")


def require(holds: bool, what: str) -> None:
    if not holds:
        raise UserError(f"the export disagrees with the native model, so it was not kept: {what}")


def reload(folder: Path, remote_code: bool) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=remote_code, output_loading_info=True
    )
    require(not any(loading.values()), f"its tensors do not match its class ({loading})")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)


def probe(tokenizer: Tokenizer, context: int) -> torch.Tensor:
    """[1, L] tokens to compare on: many, as a wrong RoPE base barely shows in the first few."""
    return torch.tensor([(tokenizer.chat_prompt(_CHATS[1]) * 16)[: min(max(context, 64), 512)]])


@torch.no_grad()
def compare_logits(exported: Any, native: XiheForCausalLM, tokenizer: Tokenizer, context: int) -> tuple[float, int]:
    """The largest difference, and over how many tokens."""
    ids = probe(tokenizer, context)
    difference = (exported(ids).logits - native(ids).logits).abs().max().item()
    require(difference <= LOGIT_TOLERANCE, f"logits differ by {difference:.1e}")
    return difference, ids.size(1)


@torch.no_grad()
def verify(
    folder: Path, native: XiheForCausalLM, tokenizer: Tokenizer, context: int, chat: bool, remote_code: bool
) -> Agreement:
    exported, their_tokenizer = reload(folder, remote_code)

    for text in _TEXTS:
        require(their_tokenizer(text)["input_ids"] == tokenizer.encode(text), f"other token ids for {text!r}")
    for turns in _CHATS:
        messages = [turn._asdict() for turn in turns]
        theirs = their_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        require(theirs["input_ids"] == tokenizer.chat_prompt(turns), "the chat template gives other tokens")

    theirs = their_tokenizer.apply_chat_template(_WITH_TOOLS["messages"], tools=_WITH_TOOLS["tools"], return_dict=True)
    (ours,) = tokenizer.encode_records([parse_chat(_WITH_TOOLS)])
    require(theirs["input_ids"] == ours.ids, "the chat template gives other tokens for tools")

    difference, tokens = compare_logits(exported, native, tokenizer, context)

    require(set(exported.generation_config.eos_token_id) == set(tokenizer.stop_ids), "other stop tokens")
    prompts = [tokenizer.chat_prompt(turns) for turns in _CHATS]
    if not chat:
        prompts = [tokenizer.text_prompt(text) for text in _TEXTS]
    greedy = Decoding(decode_strategy="greedy", max_new_tokens=32)
    replies = generate(native, prompts, greedy, tokenizer.stop_ids)
    for reply in replies:
        prompt = torch.tensor([reply.prompt])
        output = exported.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=greedy.max_new_tokens
        )
        require(output[0].tolist() == reply.prompt + reply.tokens, "a greedy reply differs, or stops elsewhere")
    return Agreement(difference, tokens, sum(reply.finish == "stop" for reply in replies))

"""Hold a native model against transformers: its export, loaded as a stranger would, or the source of its import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from xihe.base.errors import UserError
from xihe.data.chatml import as_plain_turns
from xihe.data.messages import parse_chat
from xihe.data.records import Chat, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.model import XiheForCausalLM

LOGIT_TOLERANCE = 1e-3  # fp32 rounding is near 1e-5; a wrong setting or tensor is far above
_MOST_ROUNDING = 0.1
TEXTS = ["你好，世界！龘🙂 It's 2,048.5  km,\n\n\tisn't it? ", "café cafe\u0301 ＡＢＣ <think>x</think>\n\n12"]
_CHATS: list[tuple[Turn, ...]] = [
    (Turn("user", "你是谁？"),),
    (Turn("system", "Be brief."), Turn("user", TEXTS[0]), Turn("assistant", TEXTS[1]), Turn("user", "Why?")),
]
_CALL = {"name": "weather", "arguments": {"city": "北京"}}
_WITH_TOOLS: dict[str, Any] = {
    "tools": [{"type": "function", "function": {"name": "weather", "description": "<&>", "parameters": {}}}],
    "messages": [
        {"role": "user", "content": "冷吗？"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]},
        {"role": "tool", "content": "-3"},
    ],
}
_LAST_ANSWER = Turn("assistant", "冷。", reasoning="Below zero.")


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
        raise UserError(f"the converted model disagrees with the original, so it was not kept: {what}")


def _compute_in_fp32(module: torch.nn.Module) -> None:
    """Its own weights are widened for each call alone, so that the model is never in memory at twice its size."""
    stored = {weight: weight.data for weight in module.parameters(recurse=False)}

    def set_weights(widen: bool) -> None:
        for weight, data in stored.items():
            weight.data = data.float() if widen else data

    module.register_forward_pre_hook(lambda *_: set_weights(widen=True))
    module.register_forward_hook(lambda *_: set_weights(widen=False))


def reload(folder: Path, remote_code: bool = False, stored: torch.dtype = torch.float32) -> Any:
    """transformers' model, which computes in fp32 from weights that it keeps as `stored`."""
    import transformers

    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=stored, trust_remote_code=remote_code, output_loading_info=True
    )
    require(not any(loading.values()), f"its tensors do not match its class ({loading!s:.400})")
    if stored != torch.float32:
        model.apply(_compute_in_fp32)
    return model.eval()


def compare_tokens(theirs: Any, ours: Tokenizer, chat: bool) -> None:
    """The ids of texts and, for a chat model, of prompts and of a whole chat with tools and reasoning."""
    for text in TEXTS:
        wanted = ours.text_prompt(text) if ours.chat_format else ours.encode(text)
        require(theirs(text)["input_ids"] == wanted, f"other token ids for {text!r}")
    if not chat:
        return
    template, with_tools = ours.template, parse_chat(_WITH_TOOLS)
    whole = Chat((*with_tools.turns, _LAST_ANSWER), with_tools.tools)
    whole = as_plain_turns(whole, tools=not template.writes_tools, reasoning=not template.writes_reasoning)
    for one in [*map(Chat, _CHATS), whole]:
        row, is_prompt = one.as_row(), one is not whole
        try:
            rendered = theirs.apply_chat_template(
                row["messages"], tools=row.get("tools"), add_generation_prompt=is_prompt, return_dict=True
            )
        except TemplateError:  # some take no system turn
            continue
        if is_prompt:
            require(rendered["input_ids"] == ours.chat_prompt(one.turns), "the chat template gives other tokens")
            continue
        if ours.chat_format:  # not encode_records, which writes the day of the import where a template has a date
            ids = theirs.encode(template.apply(one), add_special_tokens=False)
        else:
            ids = next(ours.encode_records([one])).ids
        require(rendered["input_ids"] == ids, "the chat template gives other tokens for tools")


def probe(tokenizer: Tokenizer, context: int) -> torch.Tensor:
    """[1, L] tokens to compare on: many, as a wrong RoPE base barely shows in the first few."""
    return torch.tensor(
        [((tokenizer.chat_prompt(_CHATS[0]) + tokenizer.encode("".join(TEXTS))) * 16)[: min(max(context, 64), 512)]]
    )


@torch.no_grad()
def compare_logits(theirs: Any, native: XiheForCausalLM, ids: Tensor) -> float:
    """The largest difference.

    Large q and k biases, as in Qwen2.5, give attention scores whose fp32 rounding alone exceeds the tolerance. To see
    how much is rounding, transformers is run again with each embedding changed by a millionth.
    """
    wanted, tolerance = theirs(ids).logits, LOGIT_TOLERANCE
    difference = native(ids).logits.sub_(wanted).abs_().max().item()
    if difference > tolerance:
        embeddings = theirs.get_input_embeddings()(ids)
        noise = 1e-6 * torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
        moved = theirs(inputs_embeds=embeddings * (1 + noise)).logits.sub_(wanted).abs_().max().item()
        tolerance = max(tolerance, 10 * moved)
    require(difference <= min(tolerance, _MOST_ROUNDING), f"logits differ by {difference:.1e}")
    return difference


@torch.no_grad()
def verify(
    folder: Path, native: XiheForCausalLM, tokenizer: Tokenizer, context: int, chat: bool, remote_code: bool
) -> Agreement:
    import transformers

    exported, ids = reload(folder, remote_code), probe(tokenizer, context)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)
    compare_tokens(their_tokenizer, tokenizer, chat or not tokenizer.chat_format)
    difference = compare_logits(exported, native, ids)

    require(set(exported.generation_config.eos_token_id) == set(tokenizer.stop_ids), "other stop tokens")
    prompts = [tokenizer.chat_prompt(turns) for turns in (_CHATS[0], _CHATS[1][1:])]
    if not chat:
        prompts = [tokenizer.text_prompt(text) for text in TEXTS]
    greedy = Decoding(decode_strategy="greedy", max_new_tokens=32)
    replies = generate(native, prompts, greedy, tokenizer.stop_ids)
    padding = list(range(native.num_tokens, native.config.vocab_size)) or None
    settings = {"do_sample": False, "max_new_tokens": greedy.max_new_tokens, "suppress_tokens": padding}
    settings |= dict.fromkeys(["temperature", "top_k", "top_p"])  # or version 4 warns that it will not use them
    for reply in replies:
        prompt = torch.tensor([reply.prompt])
        output = exported.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
        require(output[0].tolist() == reply.prompt + reply.tokens, "a greedy reply differs, or stops elsewhere")
    return Agreement(difference, ids.size(1), sum(reply.finish == "stop" for reply in replies))

"""Log-probabilities, in the layout of each endpoint."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Logprobs

LOWEST = -9999.0  # OpenAI's word for impossible. JSON has no infinity


class Scored(NamedTuple):
    token: int
    offset: int  # in characters, from the start of the prompt
    logprobs: Logprobs | None


def _spelled(tokenizer: Tokenizer, token: int) -> str:
    """A control token by its name, and a part of a character as OpenAI writes it."""
    data = tokenizer.token_bytes[token]
    try:
        return data.decode() or tokenizer.token(token) or ""
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def for_chat(tokenizer: Tokenizer, scored: Sequence[Scored]) -> dict[str, Any]:
    """The end token is no part of a message."""

    def entry(token: int, value: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes[token]) or None
        return {"token": _spelled(tokenizer, token), "logprob": max(value, LOWEST), "bytes": data}

    content = [
        entry(token, logprobs.value) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token, _, logprobs in scored
        if logprobs and token not in tokenizer.stop_ids
    ]
    return {"content": content, "refusal": None}


def for_completion(tokenizer: Tokenizer, scored: Sequence[Scored]) -> dict[str, Any]:
    """Every token is listed, the end token too: lm-eval finds the prompt's by counting from the end."""

    def likeliest(token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, value in [*logprobs.top, (token, logprobs.value)]:
            top.setdefault(
                _spelled(tokenizer, other), max(value, LOWEST)
            )  # of two that are spelled alike, the likelier
        return top

    return {
        "tokens": [_spelled(tokenizer, one.token) for one in scored],
        "token_logprobs": [one.logprobs and max(one.logprobs.value, LOWEST) for one in scored],
        "top_logprobs": [one.logprobs and likeliest(one.token, one.logprobs) for one in scored],
        "text_offset": [one.offset for one in scored],
    }

"""A Modelfile. Ollama has a template language of its own, Go's, so the chat template is translated into it."""

import json
from contextlib import suppress
from itertools import pairwise

from xihe.base.console import log
from xihe.data.records import BadRow, Chat, Turn
from xihe.data.template import PROBE
from xihe.data.tokenizer import Tokenizer
from xihe.inference.sampling import Decoding
from xihe.store.artifact import RoleFacts

MAX_CONTEXT = 8192  # Ollama allocates all of it at the start
_DOCUMENT = "{{ .Prompt }}"  # the GGUF asks for the token that opens it
# Between them, these have each role after each other one.
_ORDERS = (
    "user assistant user",
    "system user",
    "assistant user",
    "user assistant system user",
    "user system assistant user",
)


def _constant(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _around(tokenizer: Tokenizer, roles: list[str]) -> list[str]:
    """What the Jinja template writes before, between and after turns of these roles."""
    chat = Chat(tuple(Turn(role, PROBE) for role in roles))  # type: ignore[arg-type]
    return tokenizer.template.apply(chat, prompt=True).split(PROBE)


def go_template(tokenizer: Tokenizer) -> str:
    """Before each turn it writes what the Jinja template puts between the previous role and this one."""
    between: dict[tuple[str, str], str] = {}
    for roles in map(str.split, _ORDERS):
        with suppress(BadRow, ValueError):  # the template refuses this order, or leaves a turn out
            between = dict(zip(pairwise(["", *roles, "answer"]), _around(tokenizer, roles), strict=True)) | between
    if ("assistant", "system") not in between:
        where = " after the first turn" * (("", "system") in between)
        log(f"This chat template has no place for a system turn{where}, so Ollama will ignore one.")
    prompt = _constant(between.pop(("user", "answer")))
    cases = (
        f'if and (eq $last "{last}") (eq .Role "{role}") }}}}{_constant(text)}{{{{ .Content }}}}{{{{ $last = .Role }}}}'
        for (last, role), text in between.items()
    )
    turns = "{{ " + "{{ else ".join(cases) + "{{ end }}"
    return '{{ $last := "" }}{{ range .Messages }}' + turns + '{{ end }}{{ if eq $last "user" }}' + prompt + "{{ end }}"


def modelfile(gguf_name: str, tokenizer: Tokenizer, facts: RoleFacts, leading: str = "") -> str:
    ours = Decoding()  # chat.py's defaults, in place of Ollama's
    stops = "".join(f'PARAMETER stop "{tokenizer.token(index)}"\n' for index in tokenizer.stop_ids)
    return f'''FROM ./{gguf_name}
TEMPLATE """{leading + go_template(tokenizer) if facts.chat else _DOCUMENT}"""
{stops}PARAMETER num_ctx {min(facts.max_seq_len, MAX_CONTEXT)}
PARAMETER num_predict {ours.max_new_tokens}
PARAMETER temperature {ours.temperature}
PARAMETER top_k {ours.top_k}
PARAMETER top_p {ours.top_p}
PARAMETER repeat_penalty {ours.repetition_penalty}
'''

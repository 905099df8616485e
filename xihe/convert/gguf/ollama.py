"""A Modelfile. Ollama has a template language of its own, Go's, so the chat template is translated into it."""

import json

from xihe.base.console import log
from xihe.data.records import BadRow, Chat, Turn
from xihe.data.template import PROBE
from xihe.data.tokenizer import Tokenizer
from xihe.inference.sampling import Decoding
from xihe.store.artifact import RoleFacts

MAX_CONTEXT = 8192  # Ollama allocates all of it at the start
_DOCUMENT = "{{ .Prompt }}"  # the GGUF asks for the token that opens it


def _around(tokenizer: Tokenizer, *roles: str) -> list[str]:
    """What the Jinja template writes before, between and after turns of these roles, as Go's string constants."""
    chat = Chat(tuple(Turn(role, PROBE) for role in roles))  # type: ignore[arg-type]
    parts = tokenizer.template.apply(chat, prompt=True).split(PROBE)
    return [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" if part else "" for part in parts]


def go_template(tokenizer: Tokenizer) -> str:
    """For a system turn, and then questions and answers in turn, which is how Ollama hands a chat over."""
    opening, after_earlier_question, after_answer, after_question = _around(tokenizer, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _around(tokenizer, "system", "user")
        opening = (
            f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        )
    except (BadRow, ValueError):
        log("This chat template has no place for a system turn, so Ollama will ignore one.")
    return (
        opening + "{{ range $i, $_ := .Messages }}"
        '{{ if eq .Role "assistant" }}{{ .Content }}' + after_answer + '{{ else if eq .Role "user" }}{{ .Content }}'
        "{{ if eq (len (slice $.Messages $i)) 1 }}"
        + after_question
        + "{{ else }}"
        + after_earlier_question
        + "{{ end }}"
        "{{ end }}{{ end }}"
    )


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

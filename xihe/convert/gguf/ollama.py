"""Ollama's Modelfile. Ollama has a template language of its own, Go's, so the GGUF's template is not enough."""

from xihe.data.tokenizer import END_OF_TEXT, TURN_END
from xihe.inference.sampling import Decoding
from xihe.store.artifact import RoleFacts

# .Messages includes the system turn, if there is one.
_CHAT = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
_DOCUMENT = "{{ .Prompt }}"  # the GGUF asks for the token that opens it


def modelfile(gguf_name: str, facts: RoleFacts) -> str:
    ours = Decoding()  # chat.py's defaults, in place of Ollama's
    return f'''FROM ./{gguf_name}
TEMPLATE """{_CHAT if facts.chat else _DOCUMENT}"""
PARAMETER stop "{TURN_END}"
PARAMETER stop "{END_OF_TEXT}"
PARAMETER num_ctx {facts.max_seq_len}
PARAMETER num_predict {ours.max_new_tokens}
PARAMETER temperature {ours.temperature}
PARAMETER top_k {ours.top_k}
PARAMETER top_p {ours.top_p}
PARAMETER repeat_penalty {ours.repetition_penalty}
'''

"""Write a folder with a GGUF file and a Modelfile, which appears only once the file has been read back."""

from pathlib import Path

import torch

from xihe.base.files import write_text
from xihe.convert.card import gguf_card
from xihe.convert.folder import export_draft
from xihe.convert.gguf import architecture, file
from xihe.convert.gguf.vocabulary import vocabulary
from xihe.convert.verify import probe
from xihe.data.tokenizer import END_OF_TEXT, TURN_END
from xihe.inference.sampling import Decoding
from xihe.model import XiheForCausalLM
from xihe.store.artifact import RoleFacts
from xihe.store.find import Saved

# Ollama has a template language of its own, Go's, so the GGUF's template is not enough.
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


@torch.no_grad()
def export_gguf(model: XiheForCausalLM, saved: Saved, folder: Path, dtype: str) -> str:
    """Says what the check found. Leaves `model` with the file's weights, which is how their rounding is measured."""
    config, tokenizer, facts = model.config, saved.tokenizer(), saved.facts()
    metadata = {"general.name": saved.label} | architecture.settings(config, facts.max_seq_len)
    metadata |= vocabulary(tokenizer, facts.chat)
    tensors, precision = architecture.to_gguf(config, model.state_dict()), file.PRECISIONS[dtype]
    name = f"model-{precision.storage.name}.gguf"  # not the label, whose spaces a Modelfile would have to quote

    with export_draft(folder, saved.save_dir) as draft:
        file.write(draft / name, metadata, tensors, precision)
        stored = file.read_back(draft / name, metadata, tensors, precision)

        ids = probe(tokenizer, facts.max_seq_len)
        before = model(ids).logits.log_softmax(-1)
        model.load_state_dict(architecture.from_gguf(config, stored, like=model.state_dict()))
        moved = (model(ids).logits.log_softmax(-1) - before).abs()
        finding = (
            f"same settings, vocabulary and {len(tensors)} tensors; as {dtype}, the weights move log-probabilities "
            f"by {moved.mean():.2g} on average and {moved.max():.2g} at most, over {ids.size(1)} tokens"
        )
        write_text(draft / "Modelfile", modelfile(name, facts))
        write_text(draft / "README.md", gguf_card(saved, model, name, dtype, finding))
    return finding

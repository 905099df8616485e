"""An export's model card."""

import json

from xihe import __version__
from xihe.convert.verify import Agreement
from xihe.model import XiheForCausalLM
from xihe.store.find import Saved
from xihe.store.runs import read_record

CARD_MARK = "Exported by Xihe"
_SOURCE_KEYS = ("name", "revision", "license")

_CHAT_INPUT = """messages = [{"role": "user", "content": "你好"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_ADAPT = '\nmodel.load_adapter("adapter")  # needs peft. Without this line, it is the base model'
_TEXT_INPUT = 'inputs = tokenizer("<|endoftext|>从前", return_tensors="pt")  # every document opens with this token'
_PRETRAINED_TEXT_INPUT = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'


def _training_rows(saved: Saved) -> str:
    """Counts alone: a card gets published, and the user's paths and file names are theirs."""
    if not (run := read_record(saved.run_dir)):
        return ""
    rows = f"| Last stage | {run['step']:,} of {run['steps']:,} updates, {run['tokens']:,} tokens |\n"
    return rows + (f"| Its last validation loss | {run['val_loss']:.4f} |\n" if run["val_loss"] is not None else "")


def _source(source: dict[str, str | None] | None) -> tuple[str, str]:
    """Lines for the card's metadata, and rows for its table."""
    if not source:
        return "", ""
    name, revision, licence = (" ".join((source[key] or "").replace("`", "").split()) for key in _SOURCE_KEYS)
    metadata = {"base_model": name if "/" in name else "", "license": licence}  # the hub takes only its own names
    cells = {"Imported from": name, "Its revision": revision, "Its licence, which applies here too": licence}
    rows = (f"| {label} | `{text.replace('|', '/') or 'not stated'}` |\n" for label, text in cells.items())
    return "".join(f"{key}: {json.dumps(text)}\n" for key, text in metadata.items() if text), "".join(rows)


def _card(saved: Saved, model: XiheForCausalLM, shell: str, dtype: str, use: str, finding: object) -> str:
    config, facts = model.config, saved.facts()
    kind = f"MoE, top-{config.num_experts_per_topk} of {config.num_routed_experts}" if config.use_moe else "Dense"
    metadata, source = _source(facts.source)
    answers = "answers chats" if saved.is_pretrained() else "answers chats in ChatML"
    return f"""---
library_name: {"gguf" if shell == "gguf" else "transformers"}
pipeline_tag: text-generation
tags: [xihe]
{metadata}---

# {saved.label}

A small language model that {answers if facts.chat else "continues text"}. {CARD_MARK} {__version__}.

| | |
| --- | --- |
| Parameters | {sum(weight.numel() for weight in model.parameters()):,}, stored as {dtype} |
| Shape | {kind}; {config.num_hidden_layers} layers, {config.hidden_size} wide; `{shell}` shell |
| Vocabulary | {config.vocab_size:,} |
| Trained length | {facts.max_seq_len:,} tokens |
{source}{_training_rows(saved)}
## Use

From this folder:

{use}

## Limits

- Checked against the native model: {finding}.
- A model this small states falsehoods fluently. The terms of its training data apply to it.
- Other engines read a marker typed inside a message, such as `<|im_end|>`, as the control token.
  Remove markers from untrusted input.
"""


def model_card(saved: Saved, model: XiheForCausalLM, shell: str, dtype: str, agreement: Agreement) -> str:
    load = '"."' + (", trust_remote_code=True" if shell == "xihe" else "")
    adapt = "" if agreement.with_adapter is None else _ADAPT
    use = f"""```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({load})
model = AutoModelForCausalLM.from_pretrained({load}){adapt}
{_CHAT_INPUT if saved.facts().chat else _PRETRAINED_TEXT_INPUT if saved.is_pretrained() else _TEXT_INPUT}
output = model.generate(**inputs, max_new_tokens=32)
print(tokenizer.decode(output[0, inputs["input_ids"].size(1) :], skip_special_tokens=True))
```"""
    return _card(saved, model, shell, dtype, use, agreement)


def gguf_card(saved: Saved, model: XiheForCausalLM, file: str, dtype: str, finding: str) -> str:
    program = "llama-cli -st -p 你好" if saved.facts().chat else "llama-completion -p 从前"
    use = f"""```sh
{program} -m {file} -n 32
ollama create xihe -f Modelfile && ollama run xihe
```"""
    return _card(saved, model, "gguf", dtype, use, finding)

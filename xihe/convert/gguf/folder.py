"""Write a folder with a GGUF file and a Modelfile, which appears only once the file has been read back."""

from pathlib import Path

import torch

from xihe.base.files import write_text
from xihe.convert import sampling
from xihe.convert.card import gguf_card
from xihe.convert.folder import export_draft
from xihe.convert.gguf import architecture, file
from xihe.convert.gguf.ollama import modelfile
from xihe.convert.gguf.vocabulary import leading_space, vocabulary
from xihe.convert.verify import probe
from xihe.model import XiheForCausalLM
from xihe.store.find import Saved


@torch.no_grad()
def export_gguf(model: XiheForCausalLM, saved: Saved, folder: Path, dtype: str) -> str:
    """Says what the check found. Leaves `model` with the file's weights, which is how their rounding is measured."""
    config, tokenizer, facts = model.config, saved.tokenizer(), saved.facts()
    metadata = {"general.name": saved.label} | architecture.settings(config, facts.max_seq_len)
    if facts.source:
        keys = {"name": "base_model.0.name", "revision": "base_model.0.version", "license": "license"}
        metadata |= {f"general.{keys[key]}": value for key, value in facts.source.items() if value}
        metadata["general.base_model.count"] = 1
    metadata |= vocabulary(tokenizer, config.vocab_size, facts.chat) | sampling.for_gguf()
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
        write_text(draft / "Modelfile", modelfile(name, tokenizer, facts, leading_space(tokenizer, metadata)))
        write_text(draft / "README.md", gguf_card(saved, model, name, dtype, finding))
    return finding

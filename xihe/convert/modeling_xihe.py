"""The native Xihe model behind transformers' interface. It is loaded with trust_remote_code=True.

Xihe never imports this file: it is copied into an export, beside a copy of model.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .model import Packing, XiheConfig, XiheForCausalLM, attention


class XiheHFConfig(PretrainedConfig):
    model_type = "xihe"

    def __init__(self, **settings: Any) -> None:
        # Under its own key, because transformers moves and rewrites the fields that it knows.
        self.native = settings.pop("native", {})
        super().__init__(**settings)


class PaddedRows(Packing):
    """transformers' padded batch and growing cache, in the place of the native KV cache."""

    def __init__(self, visible: Tensor, new: int, cache: Any) -> None:
        super().__init__([new] * len(visible), visible.device)
        self.cache = cache
        self.positions = (visible.cumsum(dim=1) - 1).clamp(min=0)[:, -new:].flatten()
        keys = torch.arange(visible.size(1), device=visible.device)
        queries = keys[-new:, None]
        self.mask = (keys <= queries) & visible[:, None, None, :] | (keys == queries)  # padding sees only itself

    def extend(self, lengths: list[int]) -> "PaddedRows":
        return self

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        q, k, v = (x.unflatten(0, (len(self.lengths), -1)).transpose(1, 2) for x in (q, k, v))
        if self.cache is not None:
            k, v = self.cache.update(k, v, layer)
        return attention(q, k, v, self.mask, prefix).transpose(1, 2).flatten(0, 1)


class XiheHFForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = XiheHFConfig
    base_model_prefix = "model"

    def __init__(self, config: XiheHFConfig) -> None:
        super().__init__(config)
        self.model = XiheForCausalLM(XiheConfig(**config.native))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The native model initialises itself."""

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,  # the newer name of past_key_values
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **unused: Any,
    ) -> CausalLMOutputWithPast:
        x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache:
            cache = DynamicCache()
        if attention_mask is None:
            attention_mask = x.new_ones(len(x), x.size(1) + (0 if cache is None else cache.get_seq_length()))
        hidden, _ = self.model.run_layers(x, cache=PaddedRows(attention_mask.bool(), x.size(1), cache))
        logits = self.model.head(hidden)
        loss = (
            None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        )
        return CausalLMOutputWithPast(loss, logits, cache)

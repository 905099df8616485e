"""Using a saved model from Python: `xihe.load`, and the Model that it returns. chat.py is built on this."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from xihe.base.devices import DEVICE_HELP, choose_device, device_of
from xihe.base.errors import UserError
from xihe.base.flags import from_keywords, option
from xihe.data.messages import parse_chat
from xihe.data.records import BadRow, Chat, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.hf.wrapper import HFModel
from xihe.inference.answer_format import grammar_for
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding, is_for_decoding
from xihe.inference.generate import as_they_finish, stream_tokens, within_context
from xihe.inference.grammar import Grammar, grammar_error, without_open_thought
from xihe.inference.prefixes import RecentSequences
from xihe.inference.products import DTYPE_HELP, DecodingDType, foreign_dtype
from xihe.inference.sampling import Decoding, Sampler
from xihe.model import XiheForCausalLM
from xihe.store.find import RoleOptions

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or a chat as OpenAI's messages


class CutOffWarning(UserWarning):
    """An answer is not complete: it reached a limit before the model ended it, or its grammar failed."""


def _checked(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeEncodeError:
        raise UserError("the prompt is not valid UTF-8") from None


class Model:
    """A model that was trained on chats answers a prompt; one that was trained on documents continues it.

    `decoding` stands for chat.py's flags, such as temperature=0, max_new_tokens=64 or seed=1. Among them,
    json_schema (a dict) or allowed_answers (a list) holds every answer to that form.
    """

    def __init__(
        self,
        name: str,
        module: XiheForCausalLM | HFModel,
        tokenizer: Tokenizer,
        context: int,
        is_chat: bool,
        dtype: DecodingDType | None = None,
    ) -> None:
        """With a `dtype`, nothing else may change the module, and answers come from a faster copy in that precision."""
        self.name, self.tokenizer, self.is_chat = name, tokenizer, is_chat
        self.context = context  # tokens for prompt and answer together
        self._module, self._dtype, self._recent = module, dtype, RecentSequences()
        self._copy = module if isinstance(module, XiheForCausalLM) and is_for_decoding(module) else None

    def __repr__(self) -> str:
        return f"Model(name={self.name!r}, context={self.context}, is_chat={self.is_chat})"

    @property
    def module(self) -> XiheForCausalLM | HFModel:
        """Whoever takes it may change its weights or hook into it. So from then on, it gives the answers itself."""
        if self._copy is not self._module:
            self._dtype = self._copy = None
        return self._module

    def chat(self, prompt: Prompt, *, system: str | None = None, **decoding: Any) -> str:
        """One answer. Nothing is remembered between calls: for that, pass messages or use `conversation`."""
        return "".join(self.stream(prompt, system=system, **decoding))

    def stream(self, prompt: Prompt, *, system: str | None = None, **decoding: Any) -> Iterator[str]:
        """One answer as it is generated, in pieces that are whole characters."""
        settings, grammar = self._settings(decoding)
        row = self._row(Reply(self._encode(prompt, system, grammar=grammar)), settings, grammar)
        pieces = self._decode(row)

        def checked() -> Iterator[str]:
            yield from pieces
            self._warn_if_cut_off([row.reply], [grammar_error(row)], grammar)

        return checked()

    def generate(
        self, prompts: Sequence[Prompt], *, system: str | None = None, batch_size: int = 32, **decoding: Any
    ) -> list[str]:
        """An answer to each prompt, in order, decoded `batch_size` at a time."""
        if isinstance(prompts, str) or batch_size < 1:
            raise UserError("generate takes a list of prompts and a batch_size of 1 or more. For one prompt, use chat")
        settings, grammar = self._settings(decoding)
        replies = [Reply(self._encode(prompt, system, grammar=grammar)) for prompt in prompts]
        for reply in replies:  # refuse a long prompt before any work
            within_context(settings, reply.prompt, self.context)
        rows = (self._row(reply, settings, grammar) for reply in replies)  # one by one, as a grammar's state is large
        errors = [grammar_error(row) for row in as_they_finish(self._new_batch(), rows, batch_size)]
        self._warn_if_cut_off(replies, errors, grammar)
        return ["".join(self.tokenizer.stream(reply.tokens)) for reply in replies]

    def conversation(self, *, system: str | None = None, **decoding: Any) -> "Conversation":
        settings, grammar = self._settings(decoding)
        return Conversation(self, settings, system, grammar=grammar)

    def _settings(self, keywords: dict[str, Any]) -> tuple[Decoding, Grammar | None]:
        grammar = grammar_for(self.tokenizer, keywords.pop("json_schema", None), keywords.pop("allowed_answers", None))
        return from_keywords(Decoding, keywords), grammar

    def _encode(
        self, prompt: Prompt, system: str | None, history: Sequence[Turn] = (), grammar: Grammar | None = None
    ) -> list[int]:
        try:
            if isinstance(prompt, str):
                chat = Chat((*history, Turn("user", _checked(prompt))))
            else:
                chat = parse_chat({"messages": prompt})
                if chat.turns[-1].role not in ("user", "tool"):
                    raise BadRow("the last message must be the user's, or a tool's result")
            turns = (Turn("system", _checked(system)), *chat.turns) if system else chat.turns
        except BadRow as error:
            raise UserError(str(error)) from None
        if self.is_chat:
            tokens = self.tokenizer.chat_prompt(turns, chat.tools)
            return without_open_thought(self.tokenizer, tokens) if grammar else tokens
        if len(turns) > 1:
            raise UserError(f"{self.name} continues text and has no turns. Give it one text, and no system turn")
        return self.tokenizer.text_prompt(turns[0].content)

    def _decode(self, row: Row) -> Iterator[str]:
        return filter(None, self.tokenizer.stream(stream_tokens(self._new_batch(), row)))

    def _row(self, reply: Reply, decoding: Decoding, grammar: Grammar | None) -> Row:
        decoding = within_context(decoding, reply.prompt, self.context)
        return Row(reply, Sampler(decoding, constraint=grammar.start() if grammar else None))

    def _new_batch(self) -> RunningBatch:
        module, stop_ids = self._module, self.tokenizer.stop_ids
        if self._dtype and not self._copy and isinstance(module, XiheForCausalLM):
            self._copy = for_decoding(module, device_of(module), self._dtype)
        return RunningBatch(self._copy, stop_ids, self._recent) if self._copy else RunningBatch(module, stop_ids)

    def _warn_if_cut_off(self, replies: Sequence[Reply], errors: Sequence[str | None], grammar: Grammar | None) -> None:
        """Free text that continues a document has no end to miss."""
        if failed := [error for error in errors if error]:
            problem = f"{len(failed)} of {len(replies)} answer(s) were cut off, since their grammar failed: {failed[0]}"
            warnings.warn(problem, CutOffWarning, stacklevel=3)
        if (self.is_chat or grammar) and (cut := sum(reply.finish == "length" for reply in replies)):
            limits = f"max_new_tokens, or at the end of the context of {self.context:,} tokens"
            warnings.warn(f"{cut} of {len(replies)} answer(s) were cut off at {limits}", CutOffWarning, stacklevel=3)


@dataclass(eq=False)
class Conversation:
    """A chat that remembers its turns, and forgets the oldest when the context is full."""

    model: Model
    decoding: Decoding
    system: str | None = None
    history: list[Turn] = field(default_factory=list)  # stays empty for a model that continues text
    last_reply: Reply | None = None
    grammar: Grammar | None = None
    last_error: str | None = None  # why the grammar ended the last answer early, if it did

    def __post_init__(self) -> None:
        if self.system and not self.model.is_chat:
            raise UserError(f"{self.model.name} continues text and has no turns. Leave out --system")

    def chat(self, text: str) -> str:
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """An exchange enters the history once its answer is complete."""
        reply = self.last_reply = Reply(self._make_room_for(text))
        row = self.model._row(reply, self.decoding, self.grammar)
        yield from self.model._decode(row)
        self.last_error = grammar_error(row)
        self.model._warn_if_cut_off([reply], [self.last_error], self.grammar)
        if self.model.is_chat:
            self.history += [Turn("user", text), Turn("assistant", "".join(self.model.tokenizer.stream(reply.tokens)))]

    def _make_room_for(self, text: str) -> list[int]:
        """Drop old exchanges until the answer has room, and return the prompt. The system turn always stays."""
        context = self.model.context
        room = min(self.decoding.max_new_tokens, context // 2)
        for start in range(0, len(self.history) + 1, 2):
            prompt = self.model._encode(text, self.system, self.history[start:], self.grammar)
            if len(prompt) + room <= context:
                break
        if len(prompt) < context:  # a question that will be refused must not cost the history
            del self.history[:start]
        return prompt


@dataclass(kw_only=True)
class LoadOptions(RoleOptions):
    model_path: str | None = option(None, "use a Hugging Face model or peft adapter instead: a folder or hub name")
    max_seq_len: int | None = option(None, "context in tokens (default: as trained)", at_least=2, at_most=32768)
    device: str = option("auto", DEVICE_HELP)
    dtype: DecodingDType = option("auto", DTYPE_HELP)

    def load(self, keep_module: bool = True) -> Model:
        """Without `keep_module`, the fp32 weights are let go, and the module is the copy that decodes."""
        device = choose_device(self.device)
        if not self.model_path:
            saved = self.find()
            module, facts = saved.load(), saved.facts()
            module = module.to(device) if keep_module else for_decoding(module, device, self.dtype)
            context = self.max_seq_len or facts.max_seq_len
            return Model(saved.label, module, saved.tokenizer(), context, facts.chat, self.dtype)
        if self.model_name or self.role or self.peft_method or self.adapter_name:
            raise UserError("--model_path names the whole model. A peft adapter goes there, or in --adapter_path")
        from xihe.hf.models import load_for_inference  # imports transformers

        dtype = foreign_dtype(self.dtype, device)
        foreign, tokenizer, is_chat = load_for_inference(self.model_path, self.adapter_path, device, dtype)
        return Model(self.model_path, foreign, tokenizer, self.max_seq_len or foreign.context, is_chat)


def load(save_dir: str | PathLike[str] = "out", role: str | None = None, **flags: Any) -> Model:
    """Load a role (Instruct), an adapter (LoRA-Poems), or either by its full name (Xihe-5M-CPT).

    `flags` are chat.py's: model_name, peft_method, adapter_name, adapter_path, model_path, max_seq_len, device, dtype.
    """
    return from_keywords(LoadOptions, {"save_dir": save_dir, "role": role, **flags}).load()

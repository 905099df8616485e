"""Answers that always parse: at each step, llguidance says which tokens keep the text within a grammar.

Grammars are written in llguidance's Lark syntax. For each answer, give the Sampler a fresh `Grammar.start()`, and pass
a chat's prompt through `without_open_thought`.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Row
from xihe.inference.schema import SchemaChecker

MAX_GRAMMAR = 1_000_000  # characters
# The spacing of json.dumps, which training data has. It leaves no room to wander in whitespace.
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# Any spelling in tokens is allowed, so an answer that the model would get right unaided stays as it is.
OPTIONS = '%llguidance {"no_forcing": true}\n'
_PLAINER = {
    "oneOf constraints": "the options of a oneOf may overlap. Use anyOf",
    "symbols.len()": "it is too large",
    "NoExtensionBias": "no token of this model can come next",
}


def json_grammar(schema: Mapping[str, Any] | None) -> str:
    """With no schema, any JSON object."""
    return f"start: {_json_rule({'type': 'object'} if schema is None else schema, SchemaChecker())}"


def choice_grammar(answers: Sequence[str]) -> str:
    is_a_list = isinstance(answers, Collection) and not isinstance(answers, str) and len(answers) > 0
    if not is_a_list or not all(isinstance(one, str) and one for one in answers):
        raise UserError("the allowed answers must be a list of one or more texts, none of them empty")
    return "start: ANSWER\nANSWER: " + " | ".join(map(_literal, dict.fromkeys(answers)))


def tool_call_grammar(tools: Sequence[Mapping[str, Any]], tagged: bool, several: bool) -> str:
    """A call to one of OpenAI's `tools`, or with `several`, one or more. Llama's bare form holds only one."""
    if not tools:
        raise UserError("a tool call needs at least one tool")
    key, checker, calls, rules = "arguments" if tagged else "parameters", SchemaChecker(), [], []
    for number, tool in enumerate(tools):
        function = tool.get("function", tool)
        name, schema = function["name"], function.get("parameters") or {"additionalProperties": False}
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise UserError(f"the parameters of the tool {name} must be the schema of an object")
        opening = f'{{"name": {_literal(name)}, "{key}": '
        calls.append(f'{_literal(opening)} arguments_{number} "}}"')
        try:
            rules.append(f"arguments_{number}: {_json_rule({**schema, 'type': 'object'}, checker)}")
        except UserError as error:
            raise UserError(f"for the tool {name}, {error}") from None
    call = r'"<tool_call>\n" call "\n</tool_call>"' if tagged else "call"
    more = rf' ("\n" {call})*' if tagged and several else ""
    return "\n".join([f"start: {call}{more}", f"call: {' | '.join(calls)}", *rules])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_rule(schema: Mapping[str, Any], checker: SchemaChecker) -> str:
    if not isinstance(schema, Mapping):
        raise UserError(f'the schema must be an object such as {{"type": "array"}}, not a {type(schema).__name__}')
    try:  # without $schema, every draft is read as the latest, and no keyword is passed over as too new
        own = {key: value for key, value in schema.items() if key != "$schema"}
        own = json.loads(_checked(json.dumps(own, ensure_ascii=False, allow_nan=False)))  # a copy, of JSON's types
        checker.check(own)
    except RecursionError:
        raise UserError("the schema cannot be used: it is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"the schema is not JSON: {error}") from None
    return "%json " + json.dumps(own | {"x-guidance": SPACING}, ensure_ascii=False)


def _checked(text: str) -> str:
    if len(text) > MAX_GRAMMAR:
        raise UserError(f"the schema or the allowed answers take more than {MAX_GRAMMAR:,} characters")
    if re.search("[\ud800-\udfff]", text):
        raise UserError("the schema or the allowed answers are not valid UTF-8")
    return text


def opens_thought(tokenizer: Tokenizer, prompt: list[int]) -> bool:
    """Some templates end the prompt with <think>."""
    return tokenizer.decode(prompt[-10:], show_control=True).rstrip().endswith("<think>")


def without_open_thought(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """Close a <think> that the prompt ends with, as Qwen3's does when thinking is turned off.

    A grammar holds from the first token, so the answer would otherwise stand inside the model's reasoning.
    """
    if not opens_thought(tokenizer, prompt):
        return prompt
    end = len(prompt)
    while tokenizer.token_bytes[prompt[end - 1]].isspace():
        end -= 1
    return prompt[:end] + tokenizer.encode_continuation("\n\n</think>\n\n")


class Grammar:
    """Compiled and checked once, for any number of answers."""

    def __init__(self, tokenizer: Tokenizer, grammar: str) -> None:
        import llguidance

        grammar = OPTIONS + _checked(grammar)
        if tokenizer not in _VOCABULARIES:
            words = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
            _VOCABULARIES[tokenizer] = llguidance.LLTokenizer(words)
        limits = llguidance.LLParserLimits(max_items_in_row=10_000, step_max_items=500_000, verbose_errors=False)
        self._tokenizer = tokenizer
        self._matcher = llguidance.LLMatcher(_VOCABULARIES[tokenizer], grammar, log_level=0, limits=limits)
        first = self.start()
        first.allowed()
        if problem := first.error or "; ".join(self._matcher.get_grammar_warnings()):
            raise UserError(f"the schema or the allowed answers cannot be used: {problem}")

    def start(self) -> "GrammarState":
        return GrammarState(self._matcher.deep_copy(), self._tokenizer)


class GrammarState:
    """The Constraint of one answer. It never raises, since that would end the rest of its batch too.

    After an error it allows only a stop token. That answer is not complete, and the caller must report `error`.
    """

    def __init__(self, matcher: Any, tokenizer: Tokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self.error: str | None = None

    def allowed(self) -> Tensor:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self._tokenizer.vocab_size, bitorder="little").view(bool)
        if self._matcher.is_error():
            self.error = _cause(self._matcher.get_error())
            mask[:] = False
        mask[list(self._tokenizer.stop_ids)] = bool(self.error) or self._matcher.is_accepting()
        return torch.from_numpy(mask)

    def accept(self, token: int) -> None:
        if token not in self._tokenizer.stop_ids:
            self._matcher.consume_token(token)


def grammar_error(row: Row) -> str | None:
    """Why its grammar ended a row's answer early, if it did."""
    state = row.sampler.constraint
    return state.error if isinstance(state, GrammarState) else None


def _cause(error: str) -> str:
    """Without the place in our Lark text, and the excerpt of it, which the user never wrote."""
    error = re.split(r"\n\s*\d+ \|", error)[0].rpartition("failed to compile JSON schema: ")[2]
    plain = (ours for theirs, ours in _PLAINER.items() if theirs in error)
    return next(plain, " ".join(error.partition("<backtrace>")[0].split())[:300])


class _Vocabulary:
    """What llguidance asks of a tokenizer. A token that begins with the byte 0xFF is a control token to it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = [text or b"\xff<[%d]>" % index for index, text in enumerate(tokenizer.token_bytes)]
        self.eos_token_id, self.bos_token_id = tokenizer.stop_ids[0], None

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing would encode text, and OPTIONS turns that off."""
        return []


_VOCABULARIES: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()

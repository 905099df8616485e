"""A pretrained model's own chat template, rendered in jinja2's sandbox. Targets follow from the turns' structure."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from xihe.data.chatml import as_plain_turns
from xihe.data.records import BadRow, Chat, Turn

# For a base model. It needs no new token, and ends an answer with the one that the model already ends texts with,
# so even an adapter, which cannot change the embeddings, learns to stop.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# Non-characters, which Unicode keeps out of real text: to see where a template puts a text, to hide a control token
# that was typed inside a message, and to tell the template's own control tokens from those.
PROBE, MASK, STAND_IN = "\ufdd0", "\ufdd1", "\ufdd2"
_QUESTION = Turn("user", "hi")
Variables = dict[str, Any] | None  # a caller's own for the template, such as Qwen3's enable_thinking


class Rendering(NamedTuple):
    text: str
    with_stand_ins: str | None  # if control tokens were typed: the text, with STAND_IN opening each real one
    answers: list[tuple[int, int]]  # where each target begins, and where its stop token ends


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Unlike jinja2's own, it keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def _holds(text: str, part: str) -> bool:
    """Templates trim, and space their tags in their own way."""
    return part in text or "".join(part.split()) in "".join(text.split())


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: Mapping[str, str], control: Collection[str], stops: Collection[str]
    ) -> None:
        """`named_tokens` are such as eos_token. `control` are all the special tokens, and `stops` end an answer."""
        self._source, self._named_tokens = source, named_tokens
        self._any_control, self._any_stop = _any_of(control), _any_of(stops)

    @cached_property
    def _template(self) -> Any:
        """In the environment that transformers gives a template."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        # {% generation %} marks answers for transformers' own masks, and writes nothing.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", self._source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        return sandbox.from_string(source, {"raise_exception": _refuse, "documents": None, **self._named_tokens})

    @property
    def own_variables(self) -> set[str]:
        """The names that a caller's variables cannot take."""
        return {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception", *self._named_tokens}

    def apply(self, chat: Chat, prompt: bool = False, day: date | None = None, variables: Variables = None) -> str:
        """With `prompt`, the text goes on to where the next answer begins. Some templates write the `day`."""
        messages = [turn.as_message() for turn in chat.turns]
        own = {"messages": messages, "tools": list(chat.tools) or None, "add_generation_prompt": prompt}
        try:
            return self._template.render(variables or {}, **own, strftime_now=(day or date.today()).strftime)
        except Exception as error:  # a template is a program, and can raise nearly anything
            raise BadRow(f"the model's chat template refuses this chat: {error}") from None

    # What the template does, found by trying it

    def _probe(self, *turns: Turn, tools: tuple[dict[str, Any], ...] = ()) -> str:
        try:
            return self.apply(Chat(turns, tools))
        except BadRow:
            return ""

    @cached_property
    def answer_end(self) -> str | None:
        """The control token that closes an answer."""
        after = self.apply(Chat((_QUESTION, Turn("assistant", PROBE)))).partition(PROBE)[2]
        return found[0] if (found := self._any_control.match(after.lstrip())) else None

    @cached_property
    def writes_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": PROBE, "description": "", "parameters": {"properties": {}}}}
        return PROBE in self._probe(_QUESTION, tools=(tool,))

    @cached_property
    def writes_reasoning(self) -> bool:
        return PROBE in self._probe(_QUESTION, Turn("assistant", "Hello", reasoning=PROBE))

    @cached_property
    def tags_calls(self) -> bool:
        """Whether a tool call stands between <tool_call> tags, as for Qwen, or is bare JSON, as for Llama."""
        call = Turn("assistant", "", calls=({"name": "f", "arguments": {}},))
        return not self.writes_tools or "<tool_call>" in self._probe(_QUESTION, call)

    @cached_property
    def why_not_trainable(self) -> str | None:
        if not self._any_stop.fullmatch(self.answer_end or ""):
            return "does not end an answer with a stop token"
        for reasoning in ("", "Yes."):
            with suppress(BadRow):
                self.render(Chat((_QUESTION, Turn("assistant", "hello", reasoning))))
                return None
        return "opens an answer in one way when it asks for it, and in another once it is written"

    # Rendering

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._any_control.sub(lambda typed: MASK * len(typed[0]), value)
        if isinstance(value, dict):
            return {self._mask(key): self._mask(inner) for key, inner in value.items()}
        return type(value)(map(self._mask, value)) if isinstance(value, list | tuple) else value

    def render(
        self, chat: Chat, prompt: bool = False, day: date | None = None, variables: Variables = None
    ) -> Rendering:
        """What the template has no form for, tools or reasoning, is written in Xihe's."""
        chat = as_plain_turns(chat, tools=not self.writes_tools, reasoning=not self.writes_reasoning)
        safe = Chat(tuple(Turn(*self._mask(list(turn))) for turn in chat.turns), self._mask(chat.tools))
        text, safe_variables = self.apply(chat, prompt, day, variables), self._mask(variables)
        masked = text if (safe, safe_variables) == (chat, variables) else self.apply(safe, prompt, day, safe_variables)
        if len(masked) != len(text):
            raise BadRow("the model's chat template acts on a marker that is typed inside a message")
        for turn in safe.turns:
            if turn.role in ("system", "user") and not _holds(masked, turn.content):
                raise BadRow(f"the model's chat template leaves out or rewrites a {turn.role} turn of this chat")
        answers = [] if prompt else self._answers(safe, masked, day)
        return Rendering(text, None if masked == text else self._with_stand_ins(text, masked), answers)

    def _with_stand_ins(self, text: str, masked: str) -> str:
        if STAND_IN in text:
            raise BadRow(f"the chat holds {STAND_IN!a}, which is not a character. Remove it")
        characters = list(text)
        for real in self._any_control.finditer(masked):
            characters[real.start()] = STAND_IN
        return "".join(characters)

    def _answers(self, chat: Chat, text: str, day: date | None) -> list[tuple[int, int]]:
        """An answer is a target if the text holds it whole, right after the prompt that a chat would have given.

        Some templates drop the reasoning of earlier answers, which are then only context.
        """
        spans, is_kept = [], True
        for at, turn in enumerate(chat.turns):
            if turn.context_only:
                is_kept = True  # or else it does not matter
            elif turn.role == "assistant":
                before = self.apply(Chat(chat.turns[:at], chat.tools), True, day) if at else ""
                stop = self._any_stop.search(text, len(before)) if before and text.startswith(before) else None
                written = text[len(before) : stop.start()] if stop else ""
                wanted = [turn.content, turn.reasoning, *(call["name"] for call in turn.calls)]
                is_kept = stop is not None and all(_holds(written, part) for part in wanted)
                spans += [(len(before), stop.end())] if stop and is_kept else []
        if not is_kept:
            raise BadRow("the model's chat template rewrites the last answer, or does not write it after its prompt")
        return spans

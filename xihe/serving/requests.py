"""A request's body, checked and turned into rows for the engine. chat_request.py adds what only a chat has."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Reply, Row
from xihe.inference.generate import within_context
from xihe.inference.grammar import Grammar, json_grammar
from xihe.inference.sampling import Decoding, Sampler
from xihe.serving.answers import Reading
from xihe.serving.catalog import DEFAULT, ServedModel
from xihe.serving.choices import Choice, Prompt
from xihe.serving.errors import ApiError, bad_parameter

MAX_N, MAX_CHOICES, MAX_TOP_LOGPROBS = 128, 256, 20  # the choices are n for each prompt

# Where an endpoint does not implement one of these, it is accepted only with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
    "min_p": 0,
}
WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_OBJECT = TypeAdapter(dict[str, Any])  # unlike json.loads, it refuses halves of characters and endless nesting


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or a schema in the wrong place would be passed over
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # every schema is held to
    value: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    def grammar(self) -> str | None:
        return None if self.type == "text" else json_grammar(self.json_schema.value if self.json_schema else None)


class Plan(NamedTuple):
    """What a request asks of one model."""

    prompts: list[Prompt]
    reading: Reading
    grammar: Grammar | None


def check_tokens(tokens: Iterable[int], tokenizer: Tokenizer, param: str) -> None:
    """The engine trusts its rows, and an id that it cannot look up would fail the whole batch."""
    if (wrong := next((token for token in tokens if not 0 <= token < tokenizer.vocab_size), None)) is not None:
        raise bad_parameter(param, f"{wrong} is not a token id. The model's go from 0 to {tokenizer.vocab_size - 1}")


class GenerationRequest(BaseModel):
    """What both endpoints take."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    is_chat: ClassVar[bool]

    model: str = DEFAULT
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_N)
    stop: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=16)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # vLLM's clients say -1 for all
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    response_format: ResponseFormat = ResponseFormat()

    @field_validator("stop", mode="before")
    @classmethod
    def _without_empty(cls, value: Any) -> Any:
        return [one for one in (value if isinstance(value, list) else [value]) if one != ""]

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = {name: value for name, value in _OBJECT.validate_json(body).items() if value is not None}
            neutral = NEUTRAL | {"best_of": given.get("n", 1)}
            for name in (neutral.keys() - cls.model_fields.keys()) & given.keys():
                if given.pop(name) not in (neutral[name], NEUTRAL[name]):
                    raise ApiError(400, f"{name} is not supported. Leave it out", code="unsupported_value", param=name)
            return cls.model_validate({name: given[name] for name in given if name not in WITHOUT_EFFECT})
        except ValidationError as invalid:
            first = invalid.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            problem = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                problem = f"the parameter {first['loc'][-1]} is not supported"
            raise ApiError(400, f"{param or 'the body'}: {problem}", param=param) from None

    @property
    @abstractmethod
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to list at each place. None asks for no log-probabilities at all."""

    @property
    def echoes(self) -> bool:
        return False

    @abstractmethod
    def plan_for(self, served: ServedModel) -> Plan: ...

    def decoding(self, defaults: Decoding) -> Decoding:
        given: dict[str, Any] = {
            "decode_strategy": None if self.temperature is None else "sample",
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or None,
            "temperature": self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),  # 0 leaves the likeliest token
            "top_k": self.top_k and max(self.top_k, 0),
            "repetition_penalty": self.repetition_penalty,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "seed": self.seed and self.seed % 2**63,
        }
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def choices_for(self, served: ServedModel, defaults: Decoding) -> list[Choice]:
        """The n of the first prompt, and then those of the next."""
        check_tokens(self.logit_bias, served.tokenizer, "logit_bias")
        prompts, reading, grammar = self.plan_for(served)
        is_prompt_only, choices = self.max_tokens == 0 and not self.max_completion_tokens, list[Choice]()
        for prompt in prompts:
            decoding = self._within_context(self.decoding(defaults), prompt.tokens, served.context, is_prompt_only)
            for index in range(self.n):
                sampler = Sampler(decoding, index, self.logit_bias, grammar.start() if grammar else None)
                row = Row(Reply(prompt.tokens), sampler, self.top_count, self.echoes and self.top_count is not None)
                choices.append(
                    Choice(len(choices), prompt, row, served.tokenizer, reading, self.echoes, is_prompt_only)
                )
        return choices

    def _within_context(self, decoding: Decoding, prompt: list[int], context: int, is_prompt_only: bool) -> Decoding:
        if is_prompt_only and len(prompt) <= context:
            return replace(decoding, max_new_tokens=1)
        try:
            return within_context(decoding, prompt, context)
        except UserError as error:
            param = "messages" if self.is_chat else "prompt"
            raise ApiError(400, str(error), code="context_length_exceeded", param=param) from None

    def format_grammar(self, tokenizer: Tokenizer) -> Grammar | None:
        try:
            return Grammar(tokenizer, grammar) if (grammar := self.response_format.grammar()) else None
        except UserError as error:
            raise bad_parameter("response_format", error) from None


class CompletionRequest(GenerationRequest):
    is_chat = False
    prompt: list[Any]  # of texts, or of lists of token ids
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        def is_prompt(one: Any) -> bool:
            return isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) == {int})

        batch = [value] if is_prompt(value) else value
        if not batch or not isinstance(batch, list) or not all(map(is_prompt, batch)):
            raise ValueError("it must be a text, a list of one or more token ids, or a list of such prompts")
        return batch

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def plan_for(self, served: ServedModel) -> Plan:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise bad_parameter("prompt", f"the number of prompts times n may be {MAX_CHOICES} at most")
        prompts = [self._prompt(given, served.tokenizer) for given in self.prompt]
        grammar = self.format_grammar(served.tokenizer)
        return Plan(prompts, Reading(self.stop, constrained="all" if grammar else "nothing"), grammar)

    def _prompt(self, given: str | list[int], tokenizer: Tokenizer) -> Prompt:
        """A text opens as a document does. Token ids are taken as they are."""
        if isinstance(given, str):
            tokens = tokenizer.text_prompt(given)
            return Prompt(tokens, given, len(tokenizer.format.opening) if given else len(tokens))
        check_tokens(given, tokenizer, "prompt")
        return Prompt(given, tokenizer.decode(given, show_control=True))

"""A request's body, checked and turned into a prompt and decoding settings."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from xihe.base.errors import UserError
from xihe.data.messages import parse_chat
from xihe.data.records import BadRow
from xihe.inference.batch import Reply, Row
from xihe.inference.generate import within_context
from xihe.inference.sampling import Decoding, Sampler
from xihe.serving.catalog import DEFAULT, ServedModel
from xihe.serving.errors import ApiError

# Not implemented, and so accepted only with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
}
WITHOUT_EFFECT = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
_OBJECT = TypeAdapter(dict[str, Any])  # unlike json.loads, it refuses halves of characters and endless nesting


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    """What both endpoints take."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    is_chat: ClassVar[bool]

    model: str = DEFAULT
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # vLLM's clients say -1 for all
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    seed: int | None = None

    @field_validator("stop", "prompt", mode="before", check_fields=False)
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = {name: value for name, value in _OBJECT.validate_json(body).items() if value is not None}
            for name in NEUTRAL.keys() & given.keys():
                # /v1/completions takes a count for logprobs, where even 0 asks for the chosen token's.
                if given.pop(name) != NEUTRAL[name] or (name == "logprobs" and not cls.is_chat):
                    raise ApiError(400, f"{name} is not supported. Leave it out", code="unsupported_value", param=name)
            return cls.model_validate({name: given[name] for name in given if name not in WITHOUT_EFFECT})
        except ValidationError as invalid:
            first = invalid.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            problem = "this parameter is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(400, f"{param or 'the body'}: {problem}", param=param) from None

    @abstractmethod
    def prompt_for(self, served: ServedModel) -> list[int]: ...

    def tool_names(self) -> list[str]:
        return []

    def decoding(self, defaults: Decoding) -> Decoding:
        given: dict[str, Any] = {
            "decode_strategy": None if self.temperature is None else "sample",
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),  # 0 leaves the likeliest token
            "top_k": self.top_k and max(self.top_k, 0),
            "repetition_penalty": self.repetition_penalty,
            "seed": self.seed and self.seed % 2**63,
        }
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def row_for(self, served: ServedModel, defaults: Decoding) -> Row:
        prompt = self.prompt_for(served)
        try:
            return Row(Reply(prompt), Sampler(within_context(self.decoding(defaults), prompt, served.context)))
        except UserError as error:
            param = "messages" if self.is_chat else "prompt"
            raise ApiError(400, str(error), code="context_length_exceeded", param=param) from None


class CompletionRequest(GenerationRequest):
    is_chat = False
    prompt: list[str] = Field(min_length=1, max_length=1)

    def prompt_for(self, served: ServedModel) -> list[int]:
        return served.tokenizer.text_prompt(self.prompt[0])


class Function(BaseModel):
    name: str
    strict: Literal[False] | None = None  # nothing here holds the model to a schema


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(GenerationRequest):
    is_chat = True
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []  # kept as sent, since even the order of their keys is part of the prompt
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            Tool.model_validate(tool)
        return tools

    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools if self.tool_choice == "auto"]

    def prompt_for(self, served: ServedModel) -> list[int]:
        try:
            chat = parse_chat({"messages": self.messages, "tools": self.tool_names() and self.tools})
            if served.chat:
                return served.tokenizer.chat_prompt(chat.turns, chat.tools)
        except (BadRow, UserError) as error:
            raise ApiError(400, f"messages: {error}", param="messages") from None
        if len(chat.turns) > 1 or chat.tools:
            problem = f"{served.name} continues text and has no turns or tools. Send it one user message"
            raise ApiError(400, problem, param="messages")
        return served.tokenizer.text_prompt(chat.turns[0].content)

"""What only a chat's request has: messages, tools, reasoning, and the template's variables."""

from typing import Any, Literal

from pydantic import Field, field_validator

from xihe.base.errors import UserError
from xihe.data.messages import parse_chat
from xihe.data.records import BadRow
from xihe.data.tokenizer import Tokenizer
from xihe.inference.grammar import Grammar, opens_thought, tool_call_grammar, without_open_thought
from xihe.serving.answers import Constrained, Reading
from xihe.serving.catalog import ServedModel
from xihe.serving.choices import Prompt
from xihe.serving.errors import bad_parameter
from xihe.serving.requests import MAX_TOP_LOGPROBS, GenerationRequest, Plan
from xihe.serving.tools import Tool, calls_or, is_strict, name_of, text_or_calls


class ChatRequest(GenerationRequest):
    is_chat = True
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = Field({})
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[dict[str, Any]] = Field([])  # kept as sent, since even the order of their keys is part of the prompt
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            Tool.model_validate(tool)
        return tools

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def plan_for(self, served: ServedModel) -> Plan:
        if self.top_logprobs and not self.logprobs:
            raise bad_parameter("top_logprobs", "it needs logprobs to be true")
        tokenizer, tools = served.tokenizer, self._callable_tools()
        tokens = self._prompt(served)
        grammar, constrained = self._grammar(tokenizer, tools)
        if served.chat and grammar:
            tokens = without_open_thought(tokenizer, tokens)
        is_thinking = served.chat and opens_thought(tokenizer, tokens)
        reading = Reading(
            stops=self.stop,
            reasoning="none" if constrained == "all" else "begun" if is_thinking else "possible",
            tools=set(map(name_of, tools)),
            max_calls=None if self.parallel_tool_calls else 1,
            constrained=constrained,
        )
        return Plan([Prompt(tokens)], reading, grammar)

    def _callable_tools(self) -> list[dict[str, Any]]:
        choice, tools = self.tool_choice, self.tools
        if isinstance(choice, Tool):
            tools = [tool for tool in tools if name_of(tool) == choice.function.name]
        if not tools and choice not in ("auto", "none"):
            raise bad_parameter("tool_choice", "it asks for a call to a tool that is not among the tools")
        return [] if choice == "none" else tools

    def _prompt(self, served: ServedModel) -> list[int]:
        if taken := sorted(served.tokenizer.template.own_variables & self.chat_template_kwargs.keys()):
            raise bad_parameter("chat_template_kwargs", f"{taken[0]} is set by the server. Leave it out")
        try:
            chat = parse_chat({"messages": self.messages, "tools": [] if self.tool_choice == "none" else self.tools})
            if served.chat:
                return served.tokenizer.chat_prompt(chat.turns, chat.tools, self.chat_template_kwargs)
        except (BadRow, UserError) as error:
            raise bad_parameter("messages", error) from None
        if len(chat.turns) > 1 or chat.tools:
            problem = f"{served.name} continues text and has no turns or tools. Send it one user message"
            raise bad_parameter("messages", problem)
        return served.tokenizer.text_prompt(chat.turns[0].content)

    def _grammar(self, tokenizer: Tokenizer, tools: list[dict[str, Any]]) -> tuple[Grammar | None, Constrained]:
        """With what it holds of the answer. A response_format is for the content, and so gives way to a call."""
        of_format = self.format_grammar(tokenizer)
        is_forced = self.tool_choice not in ("auto", "none")
        if not is_forced and not any(map(is_strict, tools)) and not (tools and of_format):
            return of_format, "all" if of_format else "nothing"
        tagged, several = tokenizer.template.tags_calls, self.parallel_tool_calls
        try:
            if is_forced:
                source = tool_call_grammar(tools, tagged, several and self.tool_choice == "required")
            elif content := self.response_format.grammar():
                source = calls_or(content, tools, tagged, several)
            else:
                return Grammar(tokenizer, text_or_calls(tools, tagged, several)), "calls"
            return Grammar(tokenizer, source), "all"
        except UserError as error:
            raise bad_parameter("tools", error) from None

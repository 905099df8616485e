"""From a reply's tokens to what a client is told: whole characters, no stop string, reasoning and tool calls apart."""

import codecs
import json
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from xihe.data.records import BadRow
from xihe.data.tokenizer import Tokenizer
from xihe.data.values import Number, as_json_text

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"  # Xihe's and Qwen's
BARE_CALL = '{"name"'  # Llama's has no tags
_TAGGED_ENDS = re.compile(rf"\s*{CALL}\s*"), re.compile(rf"\s*{END_CALL}")
_BARE_ENDS = re.compile(r"\A"), re.compile(r"\s*\Z")
_JSON = json.JSONDecoder(parse_float=Number, parse_int=Number)
Constrained = Literal["nothing", "calls", "all"]  # what a grammar holds of an answer, and no stop string may cut


@dataclass(frozen=True)
class Reading:
    """What to look for in an answer."""

    stops: Sequence[str] = ()
    reasoning: Literal["none", "possible", "begun"] = "none"  # begun by the prompt
    tools: Collection[str] = ()
    max_calls: int | None = None
    constrained: Constrained = "nothing"


def _start_of_tail(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending begins that may grow into a marker."""
    places = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    return next((at for at in places if any(marker.startswith(text[at:]) for marker in markers)), len(text))


class MarkerScanner:
    """Passes text on up to the first marker. An ending that may grow into one is held until it is known not to."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers, self.held, self.found = markers, "", False

    def feed(self, piece: str) -> str:
        text = self.held + piece
        if self.found or not self.markers:
            cut = 0 if self.found else len(text)
        elif places := [text.index(marker) for marker in self.markers if marker in text]:
            self.found, cut = True, min(places)
        else:
            cut = _start_of_tail(text, self.markers)
        self.held = text[cut:]
        return text[:cut]

    def release(self) -> str:
        """Give up what is held, and pass all text from here on."""
        self.markers, self.found = (), False
        return self.feed("")


class ReasoningSplitter:
    """Parts an answer that opens with <think> into its reasoning and the rest, without the spacing around the tags."""

    def __init__(self, reasoning: str) -> None:
        self._place, self._held = {"none": "answer", "possible": "start", "begun": "opened"}[reasoning], ""

    def feed(self, piece: str, is_last: bool) -> tuple[str, str]:
        text, self._held, reasoning = self._held + piece, "", ""
        if self._place == "start":
            if text.lstrip().startswith(THINK):
                self._place, text = "opened", text.partition(THINK)[2]
            elif THINK.startswith(text.lstrip()) and not is_last:
                self._held, text = text, ""
            else:
                self._place = "answer"
        if self._place == "opened" and (text := text.lstrip()):
            self._place = "inside"
        if self._place == "inside":
            thought, end, text = text.partition(END_THINK)
            reasoning = (thought if end or is_last else thought[: _start_of_tail(thought, [END_THINK])]).rstrip()
            self._place, self._held = ("closed", "") if end else ("inside", thought[len(reasoning) :])
        if self._place == "closed" and (text := text.lstrip("\n")):
            self._place = "answer"
        return reasoning, text


def take_calls(text: str, tools: Collection[str], tagged: bool) -> tuple[str, list[dict[str, Any]]]:
    """The rest of the text, and the calls. One that is malformed, cut short or to an unknown tool stays text."""
    opening, closing = _TAGGED_ENDS if tagged else _BARE_ENDS
    rest, calls, taken = "", [], 0
    for opened in opening.finditer(text):
        try:  # the JSON says where it ends, since its strings may hold tags
            call, end = _JSON.raw_decode(text, opened.end())
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            is_known, function = name in tools, {"name": name, "arguments": as_json_text(arguments, "arguments")}
        except (ValueError, TypeError, KeyError, RecursionError, BadRow):
            continue
        if (
            opened.start() >= taken
            and is_known
            and isinstance(arguments, dict)
            and (closed := closing.match(text, end))
        ):
            calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
            rest, taken = rest + text[taken : opened.start()], closed.end()
    return rest + text[taken:], calls


class Answer:
    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._reading, self._token_bytes = reading, tokenizer.token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        # A control token stands for no text, so a tag or a stop string that is one would go unseen.
        tags = [THINK, END_THINK] * (reading.reasoning != "none") + [CALL, END_CALL] * bool(reading.tools)
        self._tags = {tokenizer.special[tag]: tag.encode() for tag in tags if tag in tokenizer.special}
        self._stop_tokens = {tokenizer.special[stop] for stop in reading.stops if stop in tokenizer.special}
        self._at_stop = MarkerScanner(() if reading.constrained == "all" else reading.stops)
        self._splitter = ReasoningSplitter(reading.reasoning)
        self._tagged = not reading.tools or tokenizer.template.tags_calls
        openings = [f"\n{CALL}", CALL] if self._tagged else [BARE_CALL]
        self._at_call = MarkerScanner(openings if reading.tools else ())
        self.tokens = self.characters = 0  # read so far
        self.calls: list[dict[str, Any]] = []
        self.finish: str | None = None

    def add(self, token: int, finish: str | None) -> tuple[str, str]:
        """The reasoning and content that may now be shown. `finish` is the model's, if this token is its last."""
        finish = "stop" if token in self._stop_tokens else finish
        text = self._decoder.decode(self._tags.get(token) or self._token_bytes[token])
        self.tokens, self.characters = self.tokens + 1, self.characters + len(text)
        reasoning, content = self._splitter.feed(self._at_stop.feed(text), is_last=False)
        content = self._at_call.feed(content)
        if self._reading.constrained == "all" and content:  # it is JSON, and any tag in it is part of a string
            content += self._at_call.release()
        elif self._reading.constrained == "calls" and self._at_call.found:
            self._at_call.feed(self._at_stop.release())
        if not finish and not self._at_stop.found:
            return reasoning, content

        finish, held = ("stop", "") if self._at_stop.found else (finish, self._at_stop.held)
        last_reasoning, last_content = self._splitter.feed(held, is_last=True)
        content += self._at_call.feed(last_content)
        rest, calls = take_calls(self._at_call.held, self._reading.tools, self._tagged)
        self.calls = calls[: self._reading.max_calls]
        self.finish = "tool_calls" if calls and finish == "stop" else finish
        return reasoning + last_reasoning, content + rest

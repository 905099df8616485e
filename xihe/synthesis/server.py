"""Asking the server for questions with their answers, and checking what comes back."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, Flags, option
from xihe.data.records import BadRow
from xihe.data.values import Number, as_text, named

Exchange = tuple[str, str]
REPLY_FORMAT = 'Reply with JSON alone, in this form: {"pairs": [{"question": "...", "answer": "..."}]}'


class RequestFailed(Exception):
    """One request gave nothing usable. The others go on."""


@dataclass(kw_only=True)
class ServerOptions(Flags):
    base_url: str = option(REQUIRED, "the server that gets your text, such as http://127.0.0.1:8000/v1")
    model: str = option(REQUIRED, "the model to ask for, by its name on that server")
    api_key_env: str = option("OPENAI_API_KEY", "the environment variable that holds the key, if one is needed")
    concurrency: int = option(4, "requests at a time", at_least=1, at_most=256)
    max_retries: int = option(4, "after a rate limit, a server error or a lost connection", at_least=0)
    timeout: float = option(300.0, "seconds to wait for one reply", above=0)
    max_new_tokens: int | None = option(None, "longest reply (default: the server's)", alias="max_tokens", at_least=1)
    temperature: float | None = option(None, "higher is more varied (default: the server's)", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.match(r"https?://[^/\s@]+(/|$)", self.base_url):
            raise UserError("--base_url must be like http://127.0.0.1:8000/v1, with the key in the environment")


def exchanges_in(reply: str) -> list[Exchange]:
    """Models put thoughts, a sentence or a code fence around their JSON."""
    reply = reply.rpartition("</think>")[2] if reply.lstrip().startswith("<think>") else reply
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
    try:
        start = re.search(r'\[\s*\{|\{\s*"', reply)
        data = decoder.raw_decode(reply, start.start() if start else 0)[0]
        pairs = [named(pair) for pair in (data if isinstance(data, list) else named(data).get("pairs", [data]))]
        found = [
            (as_text(p.get("question"), "question").strip(), as_text(p.get("answer"), "answer").strip()) for p in pairs
        ]
    except (ValueError, TypeError, RecursionError, BadRow):
        raise RequestFailed("not the JSON that was asked for") from None
    if not all(text.strip(".…") for pair in found for text in pair):
        raise RequestFailed("an empty question or answer")
    return found


class Server:
    def __init__(self, options: ServerOptions) -> None:
        import openai

        self.options, self.key = options, os.environ.get(options.api_key_env, "").strip()
        self.client = openai.OpenAI(
            base_url=options.base_url,
            api_key=self.key or "none",
            max_retries=options.max_retries,
            timeout=options.timeout,
        )

    def _complete(self, prompt: str) -> Any:
        import openai

        options = self.options
        given = {"max_tokens": options.max_new_tokens, "temperature": options.temperature}
        settings: Any = {key: value for key, value in given.items() if value is not None}
        try:
            return self.client.chat.completions.create(
                model=options.model, messages=[{"role": "user", "content": prompt}], **settings
            )
        except (openai.AuthenticationError, openai.PermissionDeniedError):  # their text may quote the key
            raise UserError(f"{options.base_url} refused the key in ${options.api_key_env}") from None
        except openai.NotFoundError:
            raise UserError(f"{options.base_url} has no model {options.model!r}, or the URL lacks its /v1") from None
        except openai.APITimeoutError:
            raise RequestFailed("no reply within --timeout") from None
        except openai.APIConnectionError:
            raise UserError(f"{options.base_url} cannot be reached") from None
        except openai.APIStatusError as error:
            said = error.response.text.replace(self.key, "[key]") if self.key else error.response.text
            raise RequestFailed(
                f"HTTP {error.status_code}" + (f" ({said[:200]!r})" if error.status_code == 400 else "")
            ) from None
        except (openai.APIError, ValueError):
            raise RequestFailed("not a chat completion") from None

    def ask(self, prompt: str) -> list[Exchange]:
        completion = self._complete(f"{prompt}\n\n{REPLY_FORMAT}")
        try:
            choice = completion.choices[0]
            finish, reply = choice.finish_reason, choice.message.content or ""
        except (AttributeError, IndexError, TypeError):
            raise RequestFailed("not a chat completion") from None
        if finish in ("length", "content_filter"):
            raise RequestFailed(
                "cut off (raise --max_new_tokens)" if finish == "length" else "stopped by the server's filter"
            )
        return exchanges_in(str(reply))

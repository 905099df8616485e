"""Have a model behind an OpenAI-compatible server write chats about your topics."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.data.textfile import open_text
from xihe.synthesis.collect import Request, collect
from xihe.synthesis.server import ServerOptions

PAIRS_PER_REQUEST = 5
# Requests know nothing of each other, so each takes its own angle.
ANGLES = (
    "what a beginner asks first",
    "how to do something, step by step",
    "why something is so",
    "a common mistake or misconception",
    "how two related things differ",
    "a concrete situation that needs advice",
    "a term that needs explaining",
    "a detail that an expert would ask about",
)


@dataclass(kw_only=True)
class Options(ServerOptions):
    topics: str | None = option(None, "topics, with commas between them")
    topics_path: Path | None = option(None, "or a text file with one topic a line")
    num_samples: int = option(20, "chats to ask for on each topic", at_least=1)
    turns: int = option(1, "questions in each chat", at_least=1, at_most=20)
    language: str = option("the topic's own language", "language of the chats")
    output_path: Path = option(Path("data/sft_generated.jsonl"), "JSONL file to write, or to continue")


def read_topics(options: Options) -> list[str]:
    topics = re.split("[,，、]", options.topics or "")
    if options.topics_path:
        with options.topics_path.open("rb") as raw:
            topics += open_text(raw, options.topics_path)
    if not (distinct := list(dict.fromkeys(filter(None, map(str.strip, topics))))):
        raise UserError("there is no topic. Give --topics or --topics_path")
    return distinct


def requests(topics: list[str], options: Options) -> Iterator[Request]:
    one_chat = options.turns > 1
    for number, asked in enumerate(range(0, options.num_samples, 1 if one_chat else PAIRS_PER_REQUEST)):
        pairs = options.turns if one_chat else min(PAIRS_PER_REQUEST, options.num_samples - asked)
        shape = "They form one conversation, each following from the last" if one_chat else "Each stands on its own"
        for topic in topics:
            prompt = (
                f"Write {pairs} question(s) that a person might ask an assistant, with correct and concise answers, in "
                f"{options.language}. {shape}.\nTopic: {topic}\nAngle: {ANGLES[number % len(ANGLES)]}\n"
                f"This is set {number + 1} on the topic. The higher that number, the less obvious the questions."
            )
            yield Request(prompt, topic, pairs, one_chat)


def main(options: Options) -> Path:
    collect(requests(read_topics(options), options), options.output_path, options)
    return options.output_path


if __name__ == "__main__":
    run(main, Options)

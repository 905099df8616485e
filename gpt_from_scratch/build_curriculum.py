"""Mix seed answers, simple arithmetic, and clean chats from your data, with extra weight on chosen topics."""

import random
from dataclasses import dataclass
from pathlib import Path

from gpt_from_scratch.arithmetic import simple_problems
from gpt_from_scratch.chats import read_chats, write_chats
from gpt_from_scratch.flags import DataFlags
from gpt_from_scratch.quality import QualityFlags, clean_chats, first_match, read_phrases
from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, option


@dataclass(kw_only=True)
class Options(QualityFlags):
    output_path: Path = option(REQUIRED, "the JSONL file to write", alias="output")
    max_source: int | None = option(None, "read only the first N chats", at_least=1)
    max_chars: int = option(180, "leave out longer chats, which would not fit in a window", at_least=1)
    seeds: Path | None = option(None, "chats to memorise (default: built in, model-written)")
    seed_repeat: int = option(300, "copies of each seed chat", at_least=0)
    max_math: int = option(1000, "maximum number of arithmetic problems", at_least=0)
    topics: Path | None = option(None, "a JSON object of topics, each with its phrases (default: built in)")
    max_topic: int = option(3000, "maximum number of chats on those topics", at_least=0)
    topic_repeat: int = option(3, "copies of each topic chat", at_least=1)
    max_general: int = option(10000, "maximum number of other chats", at_least=0)
    seed: int = option(0, "decides which chats are taken, and their order", at_least=0)


def main(options: Options) -> None:
    rng = random.Random(options.seed)
    seeds = read_chats(DataFlags(data_path=[str(options.seeds or Path(__file__).with_name("seeds.jsonl"))]))
    topics = read_phrases(options.topics or Path(__file__).with_name("topics.json"))
    source = read_chats(options, options.max_source)
    clean, _ = clean_chats(source, options)
    usable = [chat for chat in clean if sum(len(turn.content) for turn in chat.turns) <= options.max_chars]
    problems = [problem.chat for problem in simple_problems() if not problem.held_back]
    rng.shuffle(usable)
    rng.shuffle(problems)

    on_topic = [chat for chat in usable if first_match(chat.origin, topics)]
    general = [chat for chat in usable if not first_match(chat.origin, topics)]
    parts = {
        "seed": seeds * options.seed_repeat,
        "arithmetic": problems[: options.max_math],
        "topic": on_topic[: options.max_topic] * options.topic_repeat,
        "general": general[: options.max_general],
    }
    curriculum = [chat for part in parts.values() for chat in part]
    if not curriculum:
        raise UserError("the curriculum is empty. Raise --seed-repeat, --max-math, --max-topic or --max-general")
    rng.shuffle(curriculum)
    write_chats(options.output_path, curriculum)
    print(f"source: {len(source):,} chats, {len(clean):,} clean, {len(usable):,} of those short enough")
    for name, part in parts.items():
        print(f"{name}: {len(part):,} chats ({len(set(part)):,} distinct)")


if __name__ == "__main__":
    run(main, Options)

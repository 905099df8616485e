"""Write every sum of two small numbers as a chat, with about a tenth held back in a file of their own."""

from dataclasses import dataclass
from pathlib import Path

from gpt_from_scratch.arithmetic import sums
from gpt_from_scratch.chats import write_chats
from gpt_from_scratch.flags import HyphenFlags
from xihe.base.cli import run
from xihe.base.flags import REQUIRED, option


@dataclass(kw_only=True)
class Options(HyphenFlags):
    output_path: Path = option(
        REQUIRED, "the JSONL to write; held-back sums go to NAME_held_back.jsonl", alias="output"
    )
    max_number: int = option(49, "the largest number to add", at_least=9, at_most=999)
    repeat: int = option(1, "copies of each training sum", at_least=1)


def main(options: Options) -> None:
    problems = sums(options.max_number)
    drill = [problem.chat for problem in problems if not problem.held_back] * options.repeat
    held_back = [problem.chat for problem in problems if problem.held_back]
    write_chats(options.output_path, drill)
    held_back_path = options.output_path.with_name(f"{options.output_path.stem}_held_back.jsonl")
    write_chats(held_back_path, held_back, held_back=True)
    print(f"{options.output_path}: {len(drill):,} sums")
    print(f"{held_back_path}: {len(held_back):,} sums")


if __name__ == "__main__":
    run(main, Options)

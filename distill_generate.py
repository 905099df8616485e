"""Have a Hugging Face teacher answer the questions of a chat file, for full_sft.py to learn from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from xihe.base.cli import run
from xihe.base.console import log, progress_bar
from xihe.base.devices import DEVICE_HELP, choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.base.flags import REQUIRED, option
from xihe.data.batch import in_batches
from xihe.data.formats import format_of
from xihe.data.journal import Journal
from xihe.data.layouts import PROMPT_LAYOUTS, parse_prompts
from xihe.data.options import DataOptions
from xihe.data.reader import Skipped, read_records
from xihe.data.records import Chat, Turn
from xihe.data.sources import find_files
from xihe.data.tokenizer import AnyTokenizer
from xihe.hf.wrapper import HFModel
from xihe.inference.generate import Reply, decode_steps
from xihe.inference.sampling import Decoding, GreedyByDefault

Question = Sequence[Turn]  # a chat without its last answer
SORTED_TOGETHER = 64  # batches. More would save little padding, and hold more questions in memory


@dataclass(kw_only=True)
class Options(GreedyByDefault, DataOptions):
    teacher_path: str = option(REQUIRED, "the teacher: a folder or hub name")
    teacher_4bit: bool = option(False, "load the teacher in 4 bits, with bitsandbytes")
    output_path: Path = option(Path("data/sft_distilled.jsonl"), "JSONL file to write or continue", alias="out_path")
    max_samples: int | None = option(None, "ask only the first N distinct questions", alias="num_samples", at_least=1)
    batch_size: int = option(8, "questions per batch", at_least=1)
    device: str = option("auto", DEVICE_HELP)


def questions(options: Options, tokenizer: AnyTokenizer) -> Iterator[tuple[str, Question]]:
    """Each distinct one, with its fingerprint. Earlier answers stay, since later questions refer to them."""

    def parse(row: Any, by_line: bool) -> list[Question]:
        prompts = parse_prompts(row, by_line)
        for prompt in prompts:
            tokenizer.check(Chat((*prompt.turns, Turn("assistant", "to come")), prompt.uses_tools))
        return [prompt.turns for prompt in prompts]

    def distinct() -> Iterator[tuple[str, Question]]:
        seen = set()
        for path in find_files(options.data_path):
            if path.resolve() != options.output_path.resolve():  # it may lie in a folder that was named
                skipped, parse_row = Skipped(), partial(parse, by_line=format_of(path) == "text")
                parsed = read_records(path, parse_row, skipped if options.skip_bad_rows else None, PROMPT_LAYOUTS)
                for question in chain.from_iterable(parsed):
                    if (key := fingerprint(*question)) not in seen:
                        seen.add(key)
                        yield key, question
                skipped.report(path)

    return islice(distinct(), options.max_samples)


def answers(model: HFModel, tokenizer: AnyTokenizer, asked: Iterator[Question], options: Options) -> Iterator[Any]:
    """Yield (question, answer, outcome) as each one finishes."""
    while group := list(islice(asked, SORTED_TOGETHER * options.batch_size)):
        waiting = sorted(
            ((Reply(tokenizer.chat_prompt(turns)), turns) for turns in group), key=lambda e: len(e[0].prompt)
        )
        while waiting and len(waiting[-1][0].prompt) + options.max_new_tokens > model.context:
            yield waiting.pop()[1], "", "too long for the teacher"
        for batch in in_batches(waiting, options.batch_size):
            for _ in decode_steps(model, [reply for reply, _ in batch], options, tokenizer.stop_ids):
                for reply, question in (entry for entry in batch if entry[0].finish):
                    text = "".join(tokenizer.stream(reply.tokens)).strip()
                    yield question, text, "cut off" if reply.finish == "length" else "kept" if text else "empty"
                batch = [entry for entry in batch if not entry[0].finish]


def main(options: Options) -> Path:
    from xihe.hf.folder import short_name
    from xihe.hf.models import load_model, load_tokenizer

    path, device = options.output_path, choose_device(options.device)
    tokenizer, mark = load_tokenizer(options.teacher_path), {"teacher": short_name(options.teacher_path)}
    kept, notes = Journal.with_notes(path, mark)
    # A question that failed is asked again only with other settings, which might give another answer.
    settings = fingerprint(mark, options.teacher_4bit, [getattr(options, name) for name in vars(Decoding())])

    with kept.lock():
        outcomes = {}
        for note in notes.read_notes(kept):
            if note["outcome"] == "kept":  # unless its row is found below
                outcomes[note["question"]] = "removed by you"
            elif note["settings"] == settings:
                outcomes[note["question"]] = note["outcome"]
        outcomes |= {fingerprint(*(Turn(**turn) for turn in row["messages"][:-1])): "kept" for row in kept.read()}
        counts = Counter(outcomes.get(key, "new") for key, _ in questions(options, tokenizer))  # finds bad rows now
        if new := counts.pop("new", 0):
            log(f"Asking {new:,} questions; {counts.total():,} were asked before")
            dtype = choose_dtype("auto", device)
            model = HFModel(load_model(options.teacher_path, device, dtype, options.teacher_4bit).eval())
            asked = (question for key, question in questions(options, tokenizer) if key not in outcomes)
            for question, text, outcome in progress_bar(iterable=answers(model, tokenizer, asked, options), total=new):
                counts[outcome] += 1
                row = {"messages": [turn._asdict() for turn in (*question, Turn("assistant", text))]}
                rows = [row] if outcome == "kept" else []
                kept.append(*rows)  # even none: the notes count only while this file exists
                notes.append({"question": fingerprint(*question), "outcome": outcome, "settings": settings})

    failures = ", ".join(
        f"{counts[outcome]:,} {outcome}"
        for outcome in ("cut off", "empty", "too long for the teacher", "removed by you")
    )
    if not counts["kept"]:
        raise UserError(f"no answer was kept ({failures}). Try another --max_new_tokens")
    print(f"{path} holds answers to {counts['kept']:,} of these {counts.total():,} questions. Left out: {failures}")
    return path


if __name__ == "__main__":
    run(main, Options)

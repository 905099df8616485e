"""Have a teacher answer the questions of a chat file, for full_sft.py to learn from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from xihe.base.cli import run
from xihe.base.console import log, progress_bar
from xihe.base.devices import DEVICE_HELP, choose_device
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.base.flags import option
from xihe.data.chatml import as_plain_turns
from xihe.data.fields import NO_FIELDS
from xihe.data.formats import format_of
from xihe.data.journal import Journal
from xihe.data.messages import parse_chat
from xihe.data.options import DataOptions
from xihe.data.prompts import PROMPT_LAYOUTS, as_prompts, is_prose, read_prompt
from xihe.data.reader import Skipped, read_records
from xihe.data.records import Chat, Document, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.hf.wrapper import HFModel
from xihe.inference.batch import CausalLM, Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import as_they_finish
from xihe.inference.products import DTYPE_HELP, DecodingDType, foreign_dtype
from xihe.inference.sampling import GreedyByDefault, Sampler
from xihe.objectives.distillation import TeacherOptions
from xihe.store.artifact import short_name
from xihe.store.checkpoint import Checkpoint

SORTED_TOGETHER = 64  # batches. More would save little padding, and hold more questions in memory


@dataclass(kw_only=True)
class Options(GreedyByDefault, TeacherOptions, DataOptions):
    needs_answers = False

    output_path: Path = option(Path("data/sft_distilled.jsonl"), "JSONL file to write or continue", alias="out_path")
    max_samples: int | None = option(None, "ask only the first N distinct questions", alias="num_samples", at_least=1)
    batch_size: int = option(8, "questions answered at once", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    dtype: DecodingDType = option("auto", DTYPE_HELP)


def key_of(question: Chat) -> str:
    return fingerprint(*((turn.role, turn.content) for turn in as_plain_turns(question).turns))


def answered(question: Chat, answer: str) -> Chat:
    return Chat((*question.turns, Turn("assistant", answer)), question.tools)


def questions(options: Options, tokenizer: Tokenizer, quiet: bool = False) -> Iterator[tuple[str, Chat]]:
    """Each distinct one, with its key. Earlier answers stay, since later questions refer to them."""
    is_named = options.fields.question == ("text",)

    def parse(row: Any, path: Path) -> list[Chat]:
        read, by_line = read_prompt(row), format_of(path) == "text"
        if isinstance(read, Document) and not is_named and (not by_line or is_prose(read.text)):
            raise UserError(
                f"{path} holds documents, not questions for a teacher. prepare_md_qa.py writes questions about "
                f"documents. If each {'line' if by_line else 'text'} is a question, give --question_fields text"
            )
        asked = [prompt.chat for prompt in as_prompts(read, by_line)]
        for question in asked:
            tokenizer.check(answered(question, "to come"))
        return asked

    def distinct() -> Iterator[tuple[str, Chat]]:
        seen = set()
        for path in options.find_files(options.data_path):
            if path.resolve() != options.output_path.resolve():  # it may lie in a folder that was named
                skipped, note = Skipped(), (lambda _: None) if quiet else None
                counter = skipped if options.skip_bad_rows else None
                fields = NO_FIELDS if format_of(path) == "text" and is_named else options.fields  # to keep its lines
                parsed = read_records(path, partial(parse, path=path), counter, PROMPT_LAYOUTS, fields, note)
                for question in chain.from_iterable(parsed):
                    if (key := key_of(question)) not in seen:
                        seen.add(key)
                        yield key, question
                skipped.report(path)

    return islice(distinct(), options.max_samples)


def answers(
    model: CausalLM, context: int, tokenizer: Tokenizer, asked: Iterator[Chat], options: Options
) -> Iterator[Any]:
    """Yield (question, answer, outcome) as each one finishes."""
    batch = RunningBatch(model, tokenizer.stop_ids)
    while group := list(islice(asked, SORTED_TOGETHER * options.batch_size)):
        chats = {Row(Reply(tokenizer.chat_prompt(chat.turns, chat.tools)), Sampler(options)): chat for chat in group}
        rows = sorted(chats, key=lambda row: row.length)
        while rows and rows[-1].max_length > context:
            yield chats[rows.pop()], "", "too long for the teacher"
        for row in as_they_finish(batch, rows, options.batch_size):
            text = tokenizer.decode(row.reply.tokens).strip()
            yield chats[row], text, "cut off" if row.reply.finish == "length" else "kept" if text else "empty"


def load_teacher(options: Options, saved: Checkpoint | None, tokenizer: Tokenizer) -> tuple[CausalLM, int]:
    """The model, and its context."""
    device = choose_device(options.device)
    if saved:
        return for_decoding(saved.load(), device, options.dtype), saved.facts().max_seq_len
    from xihe.hf.models import load_model  # imports transformers

    foreign = load_model(str(options.teacher_path), device, foreign_dtype(options.dtype, device), options.teacher_4bit)
    return (model := HFModel(foreign.eval(), tokenizer.vocab_size)), model.context


def main(options: Options) -> Path:
    path = options.output_path
    if saved := options.find_teacher():
        tokenizer, mark = saved.tokenizer(), {"teacher": saved.label}
        if not saved.facts().chat:
            raise UserError(f"{saved.label} continues text, and cannot answer questions. Choose a chat model")
    else:
        from xihe.hf.models import load_tokenizer

        name = str(options.teacher_path)
        tokenizer, mark = load_tokenizer(name), {"teacher": short_name(name)}
    kept, notes = Journal.with_notes(path, mark)
    # A question that failed is asked again only with other settings, which might give another answer.
    names = ("decode_strategy", "max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed")
    penalties = [options.frequency_penalty, options.presence_penalty]
    decoding = [getattr(options, name) for name in names] + penalties * any(penalties)
    settings = fingerprint(mark, options.teacher_4bit, decoding)

    with kept.lock():
        outcomes = {}
        for note in notes.read_notes(kept):
            if note["outcome"] == "kept":  # unless its row is found below
                outcomes[note["question"]] = "removed by you"
            elif note["settings"] == settings:
                outcomes[note["question"]] = note["outcome"]
        outcomes |= {key_of(parse_chat(row).split_last_answer()[0]): "kept" for row in kept.read()}
        counts = Counter(outcomes.get(key, "new") for key, _ in questions(options, tokenizer))  # finds bad rows now
        if new := counts.pop("new", 0):
            log(f"Asking {new:,} questions; {counts.total():,} were asked before")
            model, context = load_teacher(options, saved, tokenizer)
            asked = (question for key, question in questions(options, tokenizer, quiet=True) if key not in outcomes)
            replies = answers(model, context, tokenizer, asked, options)
            for question, text, outcome in progress_bar(iterable=replies, total=new):
                counts[outcome] += 1
                rows = [answered(question, text).as_row()] if outcome == "kept" else []
                kept.append(*rows)  # even none: the notes count only while this file exists
                notes.append({"question": key_of(question), "outcome": outcome, "settings": settings})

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

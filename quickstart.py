"""Pretrain, fine-tune, question and export a tiny model in a few minutes, with no download."""

import math
import random
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xihe
from xihe import ROOT
from xihe.api import Conversation, CutOffWarning, Model
from xihe.base.cli import run
from xihe.base.console import log, printable, quoted
from xihe.base.devices import DEVICE_HELP, choose_device
from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint, fingerprint, read_json, write_json, write_jsonl
from xihe.base.flags import option
from xihe.base.interrupts import Interrupted
from xihe.data.cache import token_files
from xihe.data.fields import Fields
from xihe.data.formats import format_of
from xihe.data.layouts import parse_record
from xihe.data.options import ReadOptions, SplitOptions
from xihe.data.reader import read_records
from xihe.data.records import Chat
from xihe.data.sources import find_files, holds_rows, named_paths, visible_files
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import Dataset, load_data, train_and_validation
from xihe.documents.formats import SUFFIXES
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.starter.facts import BEYOND_THE_TABLES, write_starter_data
from xihe.store.checkpoint import Checkpoint

SHAPE: dict[str, Any] = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
MAX_SEQ_LEN = 256
TOKENS_PER_UPDATE = 1200
MAX_QUESTIONS = 320
STAGE_TITLES = {"pretrain": "Pretraining", "full_sft": "Fine-tuning"}


@dataclass(kw_only=True)
class Options(ReadOptions):
    data_path: list[str] | None = option(None, "your documents or data files (default: built-in facts)", alias="data")
    save_dir: Path = option(Path("out/quickstart"), "folder for the model, its data and its export")
    max_steps: int = option(300, "updates of fine-tuning; pretraining makes half as many", at_least=1)
    seed: int = option(42, "for initial weights and data order", at_least=0)
    device: str = option("auto", DEVICE_HELP)

    def tunes_allocator(self) -> bool:
        return choose_device(self.device).type == "cpu"


def own_rows(paths: list[str], folder: Path, named: Fields) -> list[Path]:
    """The user's data files. PDF, Word and the like go through prepare_text.py first."""
    files: list[Path] = []
    documents: list[str] = []
    for path in named_paths(paths):
        found = visible_files(path) if path.is_dir() else [path]
        if any(file.suffix.lower() in SUFFIXES and format_of(file) != "text" for file in found):
            files += (rows := [file for file in found if holds_rows(file, named)])
            documents += map(str, sorted(set(found) - set(rows)))
        else:
            files += find_files([str(path)], named, mixed=True)
    if documents:
        log("\n== Reading the documents ==")
        files.append(xihe.prepare_text(documents, output_path=folder / "own_documents.jsonl"))
    return files


def stage_settings(paths: list[str], steps: int, options: Options, tokenizer: Tokenizer) -> dict[str, Any]:
    """Updates of a fixed number of tokens, so that the time does not depend on the data."""
    data = load_data(paths, tokenizer, MAX_SEQ_LEN, None, options.skip_bad_rows, options.fields)
    batch_size = math.ceil(TOKENS_PER_UPDATE / data.samples["length"].mean())
    return {
        "data_path": paths,
        "max_seq_len": MAX_SEQ_LEN,
        "batch_size": batch_size,
        "max_steps": steps,
        "log_interval": max(1, steps // 10),
        "eval_interval": max(1, steps // 2),
        "learning_rate": 2e-3,
        "val_ratio": min(0.1, 64 / len(data)) if len(set(data.samples["digest"][:10_000])) >= 20 else 0.0,
        **{name: getattr(options, name) for name in ("save_dir", "seed", "device", "skip_bad_rows")},
    }


def run_stages(stages: dict[str, dict[str, Any]], save_dir: Path) -> Checkpoint:
    """Start over, so that any settings work in a used folder, unless this very run was interrupted."""
    files = [file_fingerprint(Path(path)) for settings in stages.values() for path in settings["data_path"]]
    run_key, marker = fingerprint(repr(stages), files), save_dir / ".interrupted.json"
    stopped = read_json(marker) if marker.exists() else {}
    if stopped.get("run") != run_key:
        marker.unlink(missing_ok=True)
        stopped = {}
    start = stopped.get("start", {})
    for stage, settings in stages.items():
        if stopped and stopped["stage"] != stage:
            continue  # it was finished before the interruption
        log(f"\n== {STAGE_TITLES[stage]} ==")
        try:
            target = getattr(xihe, stage)(**settings, **start, restart=not stopped).target
        except Interrupted:
            write_json(marker, {"run": run_key, "stage": stage, "start": start})
            raise
        marker.unlink(missing_ok=True)
        stopped, start = {}, {"model_name": target.name, "init_from": target.role}
    return target


class Answer(NamedTuple):
    question: str
    given: str
    expected: str
    is_first: bool  # in its conversation


def converse(model: Model, path: Path) -> Iterator[Answer]:
    """As in chat.py: the model's own answers are its history, and the oldest leave when the context is full."""
    for chat in read_records(path, parse_record):
        assert isinstance(chat, Chat)
        conversation = Conversation(model, Decoding(decode_strategy="greedy", max_new_tokens=32))
        for number, (question, answer) in enumerate(zip(chat.turns[::2], chat.turns[1::2], strict=True)):
            with warnings.catch_warnings(action="ignore", category=CutOffWarning):
                given = conversation.chat(question.content)
            yield Answer(question.content, given, answer.content, number == 0)


def ask_samples(model: Model, tokenizer: Tokenizer, chats: Dataset) -> Iterator[Answer]:
    """Each answer of some chats, asked for after the turns that come before it in the data."""
    asked = []
    for index in random.Random(0).sample(range(len(chats)), min(len(chats), MAX_QUESTIONS)):
        tokens, is_target = chats[index]
        edges = [0, *np.flatnonzero(np.diff(is_target, append=False)) + 1]  # where a question or an answer begins
        for before, start, end in zip(edges[::2], edges[1::2], edges[2::2], strict=False):
            asked.append((tokens[:start].tolist(), tokens[start:end].tolist(), before))
    prompts, wanted, offsets = zip(*asked[:MAX_QUESTIONS], strict=True)
    greedy = Decoding(decode_strategy="greedy", max_new_tokens=max(map(len, wanted)))
    replies = generate(model.module, prompts, greedy, tokenizer.stop_ids)
    for reply, expected, offset in zip(replies, wanted, offsets, strict=True):
        question = tokenizer.decode(reply.prompt[offset:]).lstrip().removeprefix("user\n")
        given, truth = tokenizer.decode(reply.tokens), tokenizer.decode(expected)
        yield Answer(question.removesuffix("\nassistant\n"), given, truth, offset == 0)


def excerpt(text: str) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= 200 else f"{text[:200]}..."


def score(answers: list[Answer]) -> str:
    right = sum(answer.given == answer.expected for answer in answers)
    return f"{right} of {len(answers)} ({100 * right // len(answers)}%)"


def report(answers: list[Answer], description: str) -> str:
    """Print the score with some hits and misses, and return one question."""
    hits = [answer for answer in answers if answer.given == answer.expected]
    misses = [answer for answer in answers if answer.given != answer.expected]
    for question, given, *_ in hits[:4]:
        print(f"[right] {excerpt(question)}\n    -> {excerpt(given)}")
    for question, given, expected, _ in misses[:4]:
        print(f"[wrong] {excerpt(question)}\n    -> {excerpt(given)}\n    expected: {excerpt(expected)}")
    print(f"Score: {score(answers)} exactly right, on {description}")
    if later := [answer for answer in answers if not answer.is_first]:
        print(f"After a conversation's first question: {score(later)}")
    return excerpt(next(answer for answer in hits + misses if answer.is_first).question)


def show_ignorance(model: Model) -> None:
    print("It knows its tables and nothing else:")
    with warnings.catch_warnings(action="ignore", category=CutOffWarning):  # an untaught answer may ramble
        answers = model.generate(BEYOND_THE_TABLES, temperature=0, max_new_tokens=32)
    for question, answer in zip(BEYOND_THE_TABLES, answers, strict=True):
        print(f"[never taught] {question}\n    -> {excerpt(answer)}")


def continue_documents(model: Model, tokenizer: Tokenizer, documents: Dataset) -> str:
    """Print how the model goes on from the opening of a few documents, and return one opening."""
    openings = [tokenizer.decode(documents[index][0][:8].tolist()) for index in range(min(3, len(documents)))]
    for opening, rest in zip(openings, model.generate(openings, max_new_tokens=48, seed=0), strict=True):
        print(f"{excerpt(opening)}\n    -> {excerpt(rest)}")
    return excerpt(openings[0])


def suggest(checkpoint: Checkpoint, prompt: str) -> None:
    from_clone = (Path.cwd() / "quickstart.py") == ROOT / "quickstart.py"
    python = Path(sys.executable)
    start = (
        f"{python.relative_to(ROOT) if python.is_relative_to(ROOT) else 'python'} {{}}.py" if from_clone else "xihe {}"
    )
    model = f"--save_dir {quoted(checkpoint.save_dir)} --role {checkpoint.role}"
    print("\nTry next:")
    print(f"  {start.format('chat')} {model} --prompt {quoted(prompt)}")
    print(f"  {start.format('chat')} {model}")
    print(f"  {start.format('check_data')} YOUR_FILE.jsonl --show 2")
    print(f"  {start.format('quickstart')} --data_path YOUR_FILE.jsonl")
    print(f"  {start.format('pretrain')} --help")


def main(options: Options) -> Model:
    tokenizer, folder = Tokenizer.load(), options.save_dir / "data"
    held_out: dict[str, Any] = {}
    if options.data_path:
        options.fields.require_in_one_of(paths := own_rows(options.data_path, folder, options.fields))
        files = token_files(paths, tokenizer, options.skip_bad_rows, options.fields)
        documents, chats = ([str(file.path) for file in files if file.kind == kind] for kind in ("text", "chat"))
        if not documents and not chats:
            raise UserError(f"{', '.join(options.data_path)}: there is no row to train on")
    elif options.question_fields:
        raise UserError("--question_fields is for your own table. Name it with --data_path")
    else:
        documents, chats, unseen = ([str(path)] for path in write_starter_data(folder))
        held_out = {"val_path": unseen, "val_ratio": None}

    if chats:  # read first, so that a fault in them stops the run before any training
        tuning = stage_settings(chats, options.max_steps, options, tokenizer) | held_out
        tuning |= {"question_fields": options.question_fields, "answer_field": options.answer_field}
        split = SplitOptions(**{flag.name: tuning[flag.name] for flag in fields(SplitOptions) if flag.name in tuning})
        trained, questions = train_and_validation("chat", tokenizer, split)
        if not documents:  # pretrain on the text of the chats that are not held out
            documents = [str(folder / "chats_as_documents.jsonl")]
            texts = (tokenizer.decode(trained[index][0].tolist()) for index in range(min(len(trained), 20_000)))
            write_jsonl(Path(documents[0]), [{"text": text} for text in texts])

    steps = math.ceil(options.max_steps * (0.5 if chats else 1.5))
    stages = {"pretrain": SHAPE | stage_settings(documents, steps, options, tokenizer)}
    checkpoint = run_stages(stages | {"full_sft": tuning} if chats else stages, options.save_dir)
    model = xihe.load(options.save_dir, checkpoint.label, device="cpu")
    if chats:
        log("\n== Questions ==")
        if not options.data_path:
            prompt = report(
                list(converse(model, Path(unseen[0]))), "conversations in phrasings that were never trained on"
            )
            show_ignorance(model)
        elif len(questions):
            prompt = report(list(ask_samples(model, tokenizer, questions)), "chats that were never trained on")
        else:
            answers = list(ask_samples(model, tokenizer, trained))
            prompt = report(answers, "the training chats, which were too few to hold any out")
    else:
        log("\n== Continuations (there are no chats to fine-tune on) ==")
        samples = load_data(documents, tokenizer, MAX_SEQ_LEN, "text", options.skip_bad_rows)
        assert isinstance(samples, Dataset)
        prompt = continue_documents(model, tokenizer, samples)

    log("\n== Export ==")
    xihe.convert_model(save_dir=options.save_dir, role=model.name)
    suggest(checkpoint, prompt)
    return model


if __name__ == "__main__":
    run(main, Options)

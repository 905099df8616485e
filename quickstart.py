"""Pretrain, fine-tune, question and export a tiny model in a few minutes, with no download."""

import math
import random
import shlex
import sys
import warnings
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import xihe
from xihe import ROOT
from xihe.api import CutOffWarning, Model
from xihe.base.cli import run
from xihe.base.console import log, printable
from xihe.base.devices import DEVICE_HELP, choose_device
from xihe.base.errors import UserError
from xihe.base.files import write_jsonl
from xihe.base.flags import option
from xihe.data.cache import TokenFile
from xihe.data.fields import Fields
from xihe.data.formats import format_of
from xihe.data.options import ReadOptions, SplitOptions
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
            documents += [str(file) for file in found if file not in rows]
        else:
            files += find_files([str(path)], named)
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
        "restart": True,
        **{name: getattr(options, name) for name in ("save_dir", "seed", "device", "skip_bad_rows")},
    }


def first_exchange(chats: Dataset, index: int) -> tuple[list[int], list[int]]:
    """A chat's tokens before its first answer, and those of that answer."""
    tokens, is_target = chats[index]
    start = int(is_target.argmax())
    return tokens[:start].tolist(), tokens[start : start + [*is_target[start:], False].index(False)].tolist()


def excerpt(text: str) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= 200 else f"{text[:200]}..."


def quiz(model: Model, tokenizer: Tokenizer, chats: Dataset, description: str) -> str:
    """Print the score with some hits and misses, and return one question."""
    picked = random.Random(0).sample(range(len(chats)), min(len(chats), MAX_QUESTIONS))
    prompts, wanted = zip(*(first_exchange(chats, index) for index in picked), strict=True)
    greedy = Decoding(decode_strategy="greedy", max_new_tokens=max(map(len, wanted)))
    shown: dict[bool, list[str]] = {True: [], False: []}
    for reply, expected in zip(generate(model.module, prompts, greedy, tokenizer.stop_ids), wanted, strict=True):
        question = tokenizer.decode(reply.prompt).removeprefix("user\n").removesuffix("\nassistant\n")
        answer, truth = tokenizer.decode(reply.tokens), tokenizer.decode(expected)
        lines = f"{excerpt(question)}\n    -> {excerpt(answer)}"
        shown[answer == truth].append(lines if answer == truth else f"{lines}\n    expected: {excerpt(truth)}")
    for is_right, mark in ((True, "right"), (False, "wrong")):
        for lines in shown[is_right][:4]:
            print(f"[{mark}] {lines}")
    right = len(shown[True])
    print(f"Score: {right} of {len(picked)} ({right / len(picked):.0%}) exactly right, on {description}")
    return (shown[True] or shown[False])[0].splitlines()[0]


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
    model = f"--save_dir {shlex.quote(str(checkpoint.save_dir))} --role {checkpoint.role}"
    print("\nTry next:")
    print(f"  {start.format('chat')} {model} --prompt {shlex.quote(prompt)}")
    print(f"  {start.format('chat')} {model}")
    print(f"  {start.format('check_data')} YOUR_FILE.jsonl --show 2")
    print(f"  {start.format('quickstart')} --data_path YOUR_FILE.jsonl")
    print(f"  {start.format('pretrain')} --help")


def main(options: Options) -> Model:
    tokenizer, folder = Tokenizer.load(), options.save_dir / "data"
    held_out: dict[str, Any] = {}
    if options.data_path:
        options.fields.require_in_one_of(paths := own_rows(options.data_path, folder, options.fields))
        files = [TokenFile(path, tokenizer, options.skip_bad_rows, options.fields) for path in paths]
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

    log("\n== Pretraining ==")
    steps = math.ceil(options.max_steps * (0.5 if chats else 1.5))
    result = xihe.pretrain(**SHAPE, **stage_settings(documents, steps, options, tokenizer))
    if chats:
        log("\n== Fine-tuning ==")
        result = xihe.full_sft(model_name=result.target.name, **tuning)
    model = xihe.load(options.save_dir, result.target.label, device="cpu")
    if chats:
        log("\n== Questions ==")
        if len(questions):
            unseen_kind = "chats" if options.data_path else "phrasings"
            prompt = quiz(model, tokenizer, questions, f"{unseen_kind} that were never trained on")
        else:
            prompt = quiz(model, tokenizer, trained, "the training chats, which were too few to hold any out")
        if not options.data_path:
            show_ignorance(model)
    else:
        log("\n== Continuations (there are no chats to fine-tune on) ==")
        samples = load_data(documents, tokenizer, MAX_SEQ_LEN, "text", options.skip_bad_rows)
        assert isinstance(samples, Dataset)
        prompt = continue_documents(model, tokenizer, samples)

    log("\n== Export ==")
    xihe.convert_model(save_dir=options.save_dir, role=model.name)
    suggest(result.target, prompt)
    return model


if __name__ == "__main__":
    run(main, Options)

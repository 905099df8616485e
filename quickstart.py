"""Pretrain, fine-tune, question and export a tiny model in a few minutes, with no download."""

import math
import random
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import convert_model
import full_sft
import prepare_text
import pretrain
from dataset import Dataset, load_data, train_and_validation
from model import XiheForCausalLM
from xihe import ROOT
from xihe.checkpoint import Checkpoint
from xihe.cli import Flags, option, run
from xihe.console import log, printable
from xihe.data.cache import TokenFile
from xihe.data.formats import format_of
from xihe.data.records import Turn
from xihe.data.sources import find_files, holds_rows, named_paths, visible_files
from xihe.devices import DEVICE_HELP
from xihe.documents.formats import SUFFIXES
from xihe.errors import UserError
from xihe.files import write_jsonl
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.starter.facts import BEYOND_THE_TABLES, write_starter_data
from xihe.tokenizer import Tokenizer

SHAPE: dict[str, Any] = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
MAX_SEQ_LEN = 256
TOKENS_PER_UPDATE = 1200
MAX_QUESTIONS = 320


@dataclass(kw_only=True)
class Options(Flags):
    data: list[str] | None = option(None, "your own documents, data files or folders (default: built-in facts)")
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")
    save_dir: Path = option(Path("out/quickstart"), "folder for the model, its data and its export")
    max_steps: int = option(300, "updates of fine-tuning; pretraining makes half as many", at_least=1)
    seed: int = option(42, "for initial weights and data order", at_least=0)
    device: str = option("auto", DEVICE_HELP)


def own_rows(paths: list[str], folder: Path) -> list[Path]:
    """The user's data files. PDF, Word and the like go through prepare_text.py first."""
    files: list[Path] = []
    documents: list[str] = []
    for path in named_paths(paths):
        found = visible_files(path) if path.is_dir() else [path]
        if any(file.suffix.lower() in SUFFIXES and format_of(file) != "text" for file in found):
            files += (rows := list(filter(holds_rows, found)))
            documents += [str(file) for file in found if file not in rows]
        else:
            files += find_files([str(path)])
    if documents:
        log("\n== Reading the documents ==")
        files.append(folder / "own_documents.jsonl")
        prepare_text.main(prepare_text.Options(input_dir=documents, output_path=files[-1]))
    return files


def stage_settings(paths: list[str], steps: int, options: Options, tokenizer: Tokenizer) -> dict[str, Any]:
    """Updates of a fixed number of tokens, so that the time does not depend on the data."""
    data = load_data(paths, tokenizer, MAX_SEQ_LEN, skip_bad_rows=options.skip_bad_rows)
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


def quiz(checkpoint: Checkpoint, chats: Dataset, description: str) -> str:
    """Print the score with some hits and misses, and return one question."""
    tokenizer, model = checkpoint.tokenizer(), checkpoint.load(XiheForCausalLM.from_state)
    picked = random.Random(0).sample(range(len(chats)), min(len(chats), MAX_QUESTIONS))
    prompts, wanted = zip(*(first_exchange(chats, index) for index in picked), strict=True)
    greedy = Decoding(decode_strategy="greedy", max_new_tokens=max(map(len, wanted)))
    shown: dict[bool, list[str]] = {True: [], False: []}
    for reply, expected in zip(generate(model, prompts, greedy, tokenizer.stop_ids), wanted, strict=True):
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


def show_ignorance(checkpoint: Checkpoint) -> None:
    tokenizer, model = checkpoint.tokenizer(), checkpoint.load(XiheForCausalLM.from_state)
    prompts = [tokenizer.chat_prompt([Turn("user", question)]) for question in BEYOND_THE_TABLES]
    print("It knows its tables and nothing else:")
    replies = generate(model, prompts, Decoding(decode_strategy="greedy", max_new_tokens=32), tokenizer.stop_ids)
    for question, reply in zip(BEYOND_THE_TABLES, replies, strict=True):
        print(f"[never taught] {question}\n    -> {excerpt(tokenizer.decode(reply.tokens))}")


def continue_documents(checkpoint: Checkpoint, documents: Dataset) -> str:
    """Print how the model goes on from the opening of a few documents, and return one opening."""
    tokenizer, model = checkpoint.tokenizer(), checkpoint.load(XiheForCausalLM.from_state)
    openings = [tokenizer.decode(documents[index][0][:8].tolist()) for index in range(min(3, len(documents)))]
    prompts = [tokenizer.text_prompt(opening) for opening in openings]
    for reply in generate(model, prompts, Decoding(max_new_tokens=48, seed=0), tokenizer.stop_ids):
        print(f"{excerpt(tokenizer.decode(reply.prompt))}\n    -> {excerpt(tokenizer.decode(reply.tokens))}")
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
    print(f"  {start.format('quickstart')} --data YOUR_FILE.jsonl")
    print(f"  {start.format('pretrain')} --help")


def main(options: Options) -> None:
    tokenizer, folder = Tokenizer.load(), options.save_dir / "data"
    held_out: dict[str, Any] = {}
    if options.data:
        files = [TokenFile(path, tokenizer, options.skip_bad_rows) for path in own_rows(options.data, folder)]
        documents, chats = ([str(file.path) for file in files if file.kind == kind] for kind in ("text", "chat"))
        if not documents and not chats:
            raise UserError(f"{', '.join(options.data)}: there is no row to train on")
    else:
        documents, chats, unseen = ([str(path)] for path in write_starter_data(folder))
        held_out = {"val_path": unseen, "val_ratio": None}

    if chats:  # read first, so that a fault in them stops the run before any training
        tuning = full_sft.Options(**stage_settings(chats, options.max_steps, options, tokenizer) | held_out)
        trained, questions = train_and_validation("chat", tokenizer, tuning)
        if not documents:  # pretrain on the text of the chats that are not held out
            documents = [str(folder / "chats_as_documents.jsonl")]
            texts = (tokenizer.decode(trained[index][0].tolist()) for index in range(min(len(trained), 20_000)))
            write_jsonl(Path(documents[0]), [{"text": text} for text in texts])

    log("\n== Pretraining ==")
    steps = math.ceil(options.max_steps * (0.5 if chats else 1.5))
    result = pretrain.main(pretrain.Options(**SHAPE, **stage_settings(documents, steps, options, tokenizer)))
    if chats:
        log("\n== Fine-tuning ==")
        tuning.model_name, result = result.name, result.as_role(tuning.save_as)
        full_sft.main(tuning)
        log("\n== Questions ==")
        if len(questions):
            prompt = quiz(result, questions, f"{'chats' if options.data else 'phrasings'} that were never trained on")
        else:
            prompt = quiz(result, trained, "the training chats, which were too few to hold any out")
        if not options.data:
            show_ignorance(result)
    else:
        log("\n== Continuations (there are no chats to fine-tune on) ==")
        prompt = continue_documents(result, load_data(documents, tokenizer, MAX_SEQ_LEN, None, options.skip_bad_rows))

    log("\n== Export ==")
    convert_model.main(convert_model.Options(save_dir=result.save_dir, model_name=result.name, role=result.role))
    suggest(result, prompt)


if __name__ == "__main__":
    run(main, Options)

"""Write word problems that add or subtract two-digit numbers, to try grpo.py on. The templates are model-written."""

import random
from dataclasses import dataclass
from pathlib import Path

from xihe.base.cli import run
from xihe.base.files import write_jsonl
from xihe.base.flags import Flags, option

THINGS = ("apples", "books", "coins", "stamps", "marbles", "pencils", "shells", "cards", "eggs", "buttons")
SUMS = (
    "A box holds {a} {things}. {b} more are put in. How many {things} are in the box now?",
    "There are {a} {things} on one shelf and {b} on another. How many {things} are there in all?",
    "A shop sold {a} {things} on Monday and {b} on Tuesday. How many did it sell on both days?",
    "You have {a} {things} and are given {b} more. How many {things} do you have?",
)
DIFFERENCES = (
    "A box holds {a} {things}. {b} are taken out. How many {things} are left in the box?",
    "A shop had {a} {things} and sold {b} of them. How many does it still have?",
    "You have {a} {things} and give away {b}. How many {things} do you have left?",
    "There were {a} {things} on a table, and {b} were lost. How many {things} remain?",
)


@dataclass(kw_only=True)
class Options(Flags):
    output_path: Path = option(Path("data"), "folder for problems_train, problems_worked and problems_test.jsonl")
    train: int = option(600, "problems to train on", at_least=1, at_most=3000)
    test: int = option(500, "problems to test on; none has the numbers of a training problem", at_least=1, at_most=1000)


def main(options: Options) -> None:
    chance, rows, worked = random.Random(0), [], []
    pairs = [(a, b) for a in range(10, 100) for b in range(10, a)]
    for a, b in chance.sample(pairs, len(pairs)):
        is_sum = chance.random() < 0.5
        a, b = chance.sample([a, b], 2) if is_sum else (a, b)
        question = chance.choice(SUMS if is_sum else DIFFERENCES).format(a=a, b=b, things=chance.choice(THINGS))
        result = a + b if is_sum else a - b
        rows.append({"question": question, "answer": str(result)})
        worked.append({"question": question, "answer": f"{a} {'+' if is_sum else '-'} {b} = {result}"})
    write_jsonl(options.output_path / "problems_worked.jsonl", worked[: options.train])  # for SFT
    write_jsonl(options.output_path / "problems_train.jsonl", rows[: options.train])
    write_jsonl(options.output_path / "problems_test.jsonl", rows[-options.test :])
    print(options.output_path)


if __name__ == "__main__":
    run(main, Options)

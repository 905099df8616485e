"""Compare roles and adapters on documents, chats, preference pairs, multiple choice and scored answers."""

import json
from typing import Any

from xihe.base.cli import run
from xihe.base.console import log, printable
from xihe.evaluation.comparison import compare, read_tasks
from xihe.evaluation.options import EvalOptions as Options
from xihe.evaluation.options import choose_models
from xihe.evaluation.page import check_report_path, write_report
from xihe.evaluation.table import as_text

PRETRAINED_LENGTH = 2048  # batches of such a model's whole context would not fit a laptop


def main(options: Options) -> dict[str, Any]:
    if options.report:
        check_report_path(options.report)
    models, reference = choose_models(options)
    # The samples are cut once, to a length that every model knows, so that all are scored on the same ones.
    length = min(saved.facts().max_seq_len for saved in models)
    if models[0].is_pretrained():
        length = min(length, PRETRAINED_LENGTH)
    tasks = read_tasks(options, models[0].tokenizer(), length)

    comparison = compare(models, reference, tasks, options)
    print(printable(json.dumps(comparison.as_json(), ensure_ascii=False) if options.json else as_text(comparison)))
    if options.report:
        write_report(options.report, comparison)
        log(f"Wrote {options.report}")
    return comparison.as_json()


if __name__ == "__main__":
    run(main, Options)

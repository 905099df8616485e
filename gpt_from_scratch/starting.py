"""Where a run starts: where it was interrupted, at another run's weights, or at random ones."""

from itertools import count
from pathlib import Path

from gpt_from_scratch.checkpoint import Checkpoint, Progress
from gpt_from_scratch.corpus import Corpus
from gpt_from_scratch.model import Config, init_params
from gpt_from_scratch.train_options import Options
from xihe.base.console import log
from xihe.base.errors import UserError

BEST, LATEST = "best.npz", "latest.npz"


def starting_point(options: Options, corpus: Corpus) -> Checkpoint:
    """Changes no file, so that a mistake found later still leaves the folder as it was."""
    progress = Progress(options.settings(corpus.fingerprint))
    latest = options.checkpoint_dir / LATEST
    if latest.exists() and not options.restart:
        earlier = Checkpoint.load(latest)
        if earlier.progress.step < earlier.progress.settings["--steps"]:
            _check_same_run(earlier.progress, progress, latest)
            log(f"Resuming {latest} after step {earlier.progress.step}")
            return earlier
    if options.init_from:
        source = Checkpoint.load(options.init_from)
        source.check_tokenizer(corpus.tokenizer, options.data_dir)
        _check_same_shape(source.config, options)
        return Checkpoint(source.config, source.tokenizer, progress, source.params)
    config = Config(len(corpus.tokenizer), **{"seq_len": corpus.seq_len} | options.shape)
    return Checkpoint(config, corpus.tokenizer, progress, init_params(config, options.seed))


def _check_same_run(earlier: Progress, now: Progress, path: Path) -> None:
    changes = [
        f"{name} was {earlier.settings.get(name)} and is now {now.settings.get(name)}"
        for name in earlier.settings | now.settings
        if earlier.settings.get(name) != now.settings.get(name)
    ]
    if changes:
        raise UserError(
            f"{path} is an unfinished run with other settings: {'; '.join(changes)}.\n"
            "Repeat its command to resume it, pass --restart to set it aside, or use another --checkpoint-dir"
        )


def _check_same_shape(config: Config, options: Options) -> None:
    for name, size in options.shape.items():
        stored = getattr(config, name)
        if size > stored if name == "seq_len" else size != stored:  # shorter windows just use fewer positions
            flag = options.spell(name)
            raise UserError(f"{options.init_from} has {flag} {stored}, which cannot become {size}. Leave {flag} out")


def set_aside(folder: Path) -> None:
    """Move an earlier run's checkpoints to replaced/1, replaced/2, ..."""
    if earlier := [folder / name for name in (BEST, LATEST) if (folder / name).exists()]:
        kept = next(path for number in count(1) if not (path := folder / "replaced" / str(number)).exists())
        kept.mkdir(parents=True)
        for path in earlier:
            path.rename(kept / path.name)
        log(f"Moved the earlier checkpoints to {kept}")

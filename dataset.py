"""From tokenized records to samples, targets and batches.

A sample is a span of n + 1 tokens: the model reads the first n and predicts the last n.
The tokenizer says which tokens are targets, and xihe/data/batch.py packs samples end to end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
import torch

from xihe.base.console import advice, log
from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint, fingerprint
from xihe.data.batch import Batch, PairBatch, Sample
from xihe.data.cache import TokenFile, digest, token_files
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.mixing import mix, weighted_sources
from xihe.data.options import SplitOptions
from xihe.data.records import Kind
from xihe.data.sources import find_files
from xihe.data.split import hold_out
from xihe.data.tokenizer import Tokenizer

SAMPLE = np.dtype(
    [
        ("start", "<i8"),  # in its file's tokens
        ("length", "<i4"),  # n, the tokens that the model reads
        ("targets", "<i4"),  # how many of the n predictions count; 0 marks a record to drop
        ("truncated", "?"),
        ("origin", "<u8"),  # a hash of the source document
        ("digest", "<u8"),  # a hash of the tokens
    ]
)
Span = tuple[int, int, bool]  # offset in the record, n, truncated


def cut_document(is_target: np.ndarray, max_seq_len: int) -> list[Span]:
    """Consecutive windows that share one token, so that each token is a target exactly once."""
    inputs = len(is_target) - 1
    return [(offset, min(max_seq_len, inputs - offset), False) for offset in range(0, inputs, max_seq_len)]


def cut_chat(is_target: np.ndarray, max_seq_len: int) -> list[Span]:
    """One window, up to the last target that fits. An answer that is cut short gets no end token."""
    targets = np.flatnonzero(is_target)
    fitting = targets[targets <= max_seq_len]
    return [(0, int(fitting[-1]), len(fitting) < len(targets))] if len(fitting) else []


def cut_records(file: TokenFile, max_seq_len: int) -> Iterator[tuple[Any, ...]]:
    """The rows of a file's SAMPLE table."""
    cut = cut_document if file.kind == "text" else cut_chat
    for start, origin, tokens, is_target in file.scan():
        for offset, length, truncated in cut(is_target, max_seq_len) or [(0, 0, False)]:
            span = slice(offset, offset + length + 1)
            targets = np.count_nonzero(is_target[span][1:])
            yield start + offset, length, targets, truncated, origin, digest(tokens[span].tobytes())


@dataclass(frozen=True)
class Dataset:
    """Documents or chats. Only this small table of samples is in memory; the tokens stay on disk."""

    kind: Kind
    files: list[TokenFile]
    samples: np.ndarray  # SAMPLE
    file_of: np.ndarray  # each sample's index into `files`
    dropped: int = 0  # records with no target

    @classmethod
    def cut(cls, kind: Kind, files: list[TokenFile], max_seq_len: int) -> "Dataset":
        """Records with no target are still in it, as samples of no targets."""
        key = f"samples-{max_seq_len}-{file_fingerprint(Path(__file__))}"
        tables = [file.derived(key, SAMPLE, partial(cut_records, file, max_seq_len)) for file in files]
        file_of = np.repeat(np.arange(len(files), dtype=np.int32), [len(table) for table in tables])
        return cls(kind, files, np.concatenate(tables), file_of)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        """A sample's n + 1 tokens, and which of them are targets. The first never is."""
        file, sample = self.files[self.file_of[index]], self.samples[index]
        span = slice(sample["start"], sample["start"] + sample["length"] + 1)
        return file.tokens[span].astype(np.int64), np.concatenate([[False], file.is_target[span][1:]])

    def record_of(self, index: int) -> tuple[int, int]:
        """Which file a sample is from, and which record of it."""
        file = int(self.file_of[index])
        return file, int(np.searchsorted(self.files[file].records["start"], self.samples["start"][index], "right")) - 1

    def hashes(self) -> np.ndarray:
        """A hash of each record that a sample comes from, and of each such chat's opening question."""
        found = [] if self.kind == "text" else [self.samples["origin"]]
        ends = np.bincount(self.file_of, minlength=len(self.files)).cumsum()
        starts_by_file = np.split(self.samples["start"][np.argsort(self.file_of, kind="stable")], ends[:-1])
        for file, starts in zip(self.files, starts_by_file, strict=True):
            found.append(file.record_hashes()[np.searchsorted(file.records["start"], starts, "right") - 1])
        return np.concatenate(found)

    def batch(self, indices: Sequence[int]) -> Batch:
        # Sorted by length, so that samples of equal length share one attention call.
        return Batch.pack(sorted((self[index] for index in indices), key=lambda sample: len(sample[0])))

    def num_targets(self, indices: Sequence[int]) -> int:
        """What these samples' summed loss is divided by. Every rank knows it without reading them."""
        return int(self.samples["targets"][list(indices)].sum())

    def select(self, mask: np.ndarray | slice) -> Self:
        return replace(self, samples=self.samples[mask], file_of=self.file_of[mask])

    def in_pieces(self, length: int) -> Self:
        """Documents' samples, cut again as `cut_document` cuts. A piece keeps its sample's hashes."""
        counts = -(-self.samples["length"] // length)
        pieces = self.select(np.repeat(np.arange(len(self)), counts))
        offsets = length * (np.arange(len(pieces)) - np.repeat(counts.cumsum() - counts, counts))
        pieces.samples["start"] += offsets
        pieces.samples["targets"] = pieces.samples["length"] = np.minimum(pieces.samples["length"] - offsets, length)
        return pieces

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(digest(self.samples["digest"].tobytes()))

    def summary(self) -> dict[str, Any]:
        """Counts, and a fingerprint of exactly what would be trained on."""
        return {
            "kind": self.kind,
            "rows": sum(len(file.records) for file in self.files),
            "samples": len(self),
            "tokens": int(self.samples["length"].sum(dtype=np.int64)),
            "supervised_tokens": int(self.samples["targets"].sum(dtype=np.int64)),
            "truncated": int(self.samples["truncated"].sum()),
            "dropped": self.dropped,
            "skipped": sum(file.skipped.count for file in self.files),
            "fingerprint": self._fingerprint,
            "files": {str(file.path): file.fingerprint for file in self.files},
        }

    def describe(self) -> str:
        return (
            "{rows:,} rows -> {samples:,} {kind} samples, {tokens:,} tokens ({supervised_tokens:,} supervised); "
            "{truncated:,} truncated, {dropped:,} dropped for having no target, {skipped:,} bad rows skipped"
        ).format_map(self.summary())


@dataclass(frozen=True)
class Pairs:
    """Preference pairs. Each side is a whole chat whose last answer is its only target."""

    kind: ClassVar[Kind] = "pair"
    chosen: Dataset
    rejected: Dataset
    reference: torch.Tensor  # [2, pairs] each answer's log-probability under the reference model, once scored
    too_long: int
    identical: int

    @classmethod
    def of(cls, sides: Dataset) -> "Pairs":
        """A cut answer would be judged by its opening alone, and equal sides teach nothing, so both are dropped."""
        chosen, rejected = sides.select(slice(0, None, 2)), sides.select(slice(1, None, 2))
        fits = ((sides.samples["targets"] > 0) & ~sides.samples["truncated"]).reshape(-1, 2).all(axis=1)
        differ = chosen.samples["digest"] != rejected.samples["digest"]
        pairs = cls(chosen, rejected, torch.zeros(2, len(fits)), int((~fits).sum()), int((fits & ~differ).sum()))
        return pairs.select(fits & differ)

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def file_of(self) -> np.ndarray:
        return self.chosen.file_of

    @property
    def samples(self) -> np.ndarray:
        """Both sides as one: their sizes added, their hashes mixed."""
        both, other = self.chosen.samples.copy(), self.rejected.samples
        both["length"] += other["length"]
        both["targets"] += other["targets"]
        both["digest"] ^= other["digest"] >> 1  # shifted, so that swapping the sides makes another pair
        return both

    def hashes(self) -> np.ndarray:
        return np.concatenate([self.chosen.hashes(), self.rejected.hashes()])

    def batch(self, indices: Sequence[int]) -> PairBatch:
        samples = [side[index] for side in (self.chosen, self.rejected) for index in indices]
        answer_lengths = [int(is_target.sum()) for _, is_target in samples]
        return PairBatch.pack(samples, answer_lengths=answer_lengths, reference=self.reference[:, list(indices)])

    def num_targets(self, indices: Sequence[int]) -> int:
        """A pair's loss is one term, however long its answers are."""
        return len(indices)

    def select(self, mask: np.ndarray) -> "Pairs":
        chosen, rejected = self.chosen.select(mask), self.rejected.select(mask)
        return replace(self, chosen=chosen, rejected=rejected, reference=self.reference[:, mask])

    def summary(self) -> dict[str, Any]:
        counts = replace(self.chosen, samples=self.samples).summary()
        dropped = {"dropped": self.too_long + self.identical, "too_long": self.too_long, "identical": self.identical}
        return counts | {"rows": counts["rows"] // 2} | dropped

    def describe(self) -> str:
        return (
            "{rows:,} rows -> {samples:,} pairs, {tokens:,} tokens ({supervised_tokens:,} in answers); dropped "
            "{too_long:,} longer than --max_seq_len and {identical:,} with identical sides; "
            "{skipped:,} bad rows skipped"
        ).format_map(self.summary())


def load_data(
    paths: Sequence[str],
    tokenizer: Tokenizer,
    max_seq_len: int,
    kind: Kind | None = None,
    skip_bad_rows: bool = False,
    fields: Fields = NO_FIELDS,
) -> Dataset | Pairs:
    """Documents, chats or pairs, as the files hold. They must all be of one kind, and of `kind` if that is given."""
    files = token_files(find_files(paths, fields), tokenizer, skip_bad_rows, fields)
    everything = Dataset.cut(_common_kind(files, kind), files, max_seq_len)
    usable = everything.samples["targets"] > 0
    data: Dataset | Pairs
    if everything.kind == "pair":
        data = Pairs.of(everything)
        cause = (
            f"{data.too_long:,} pairs exceed --max_seq_len {max_seq_len} and {data.identical:,} have identical sides"
        )
    else:
        data = replace(everything.select(usable), dropped=int((~usable).sum()))
        cause = f"no answer begins within {max_seq_len} tokens" + advice(". Raise --max_seq_len")
    if not len(data):
        raise UserError(f"{', '.join(paths)}: {'every text is empty' if data.kind == 'text' else cause}")
    return data


def _common_kind(files: list[TokenFile], wanted: Kind | None) -> Kind:
    uses = {
        "text": "documents (for pretrain.py and cpt.py)",
        "chat": "chats (for full_sft.py)",
        "pair": "preference pairs (for dpo.py)",
    }
    for file in files:
        if file.kind is None and not file.skipped.count:
            raise UserError(f"{file.path} holds no rows")
        wanted = wanted or file.kind
        if file.kind and wanted and file.kind != wanted:
            hint = ". For a table of questions and answers, give --question_fields and --answer_field"
            problem = f"{file.path} holds {uses[file.kind]}, but {uses[wanted]} are expected here"
            raise UserError(problem + hint * ((file.kind, wanted) == ("text", "chat")))
    if wanted is None or not any(file.kind for file in files):
        raise UserError("every row was skipped, so there is nothing to read")
    return wanted


@overload
def train_and_validation(
    kind: Literal["text", "chat"], tokenizer: Tokenizer, options: SplitOptions
) -> tuple[Dataset, Dataset]: ...
@overload
def train_and_validation(kind: Literal["pair"], tokenizer: Tokenizer, options: SplitOptions) -> tuple[Pairs, Pairs]: ...
def train_and_validation(
    kind: Kind, tokenizer: Tokenizer, options: SplitOptions
) -> tuple[Dataset | Pairs, Dataset | Pairs]:
    """A stage's data. The validation set may be empty."""

    def load(paths: list[str], label: str) -> Dataset | Pairs:
        data = load_data(paths, tokenizer, options.max_seq_len, kind, options.skip_bad_rows, options.fields)
        log(f"{label}: {data.describe()}")
        return data

    options.check_fields([*options.data_path, *(options.val_path or [])])
    sources = (
        weighted_sources(options.data_path, options.data_weights, options.fields) if options.data_weights else None
    )
    data = load(options.data_path, "Data")
    if options.val_path:
        train, validation = data, load(options.val_path, "Validation")
        if seen := np.isin(validation.samples["digest"], data.samples["digest"]).sum():
            log(f"{seen:,} of the validation samples are also training samples, which flatters val_loss.")
    else:
        held = hold_out(data.samples["origin"], data.samples["digest"], options.val_ratio)
        if held.any():
            log(f"Validation: {held.sum():,} of these samples are held out")
        train, validation = data.select(~held), data.select(held)
    if sources:  # after the split, so that no repeat of a held-out sample is trained on
        train = train.select(mix(sources, train.file_of, train.samples["targets"], options.seed))
    return train, validation

"""Match two tokenizations of one answer by the bytes that their tokens cover."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from os.path import commonprefix

END = b"\xff"  # stands for an answer's stop token. No UTF-8 text has this byte


def align(first: Sequence[bytes], second: Sequence[bytes]) -> list[tuple[range, range]]:
    """The shortest groups of tokens, one from each side, that cover the same bytes.

    Bytes, because a token may hold part of a character. White space at the start is ignored, since templates and
    tokenizers add or trim it. The groups end where the texts part: one may be cut short, or normalised.
    """
    texts = [b"".join(tokens) for tokens in (first, second)]
    skipped = [0, 0] if texts[0][:1] == texts[1][:1] else [len(text) - len(text.lstrip()) for text in texts]
    shared = len(commonprefix([text[skip:] for text, skip in zip(texts, skipped, strict=True)]))  # noqa: RUF071
    # For each side: from the byte at which a token ends, to how many tokens lie before that byte.
    ours, theirs = (
        {end - skip: count for count, end in enumerate(accumulate(map(len, tokens)), 1)}
        for tokens, skip in zip((first, second), skipped, strict=True)
    )
    cuts = [(0, 0), *((ours[end], theirs[end]) for end in ours if end in theirs and 0 < end <= shared)]
    return [(range(a, next_a), range(b, next_b)) for (a, b), (next_a, next_b) in pairwise(cuts)]

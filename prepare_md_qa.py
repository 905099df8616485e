"""Have a model behind an OpenAI-compatible server write questions and answers about your documents."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from xihe.base.cli import run
from xihe.base.flags import REQUIRED, option
from xihe.documents.corpus import Chunk, DocumentOptions, read_chunks
from xihe.synthesis.collect import Request, collect
from xihe.synthesis.server import ServerOptions


@dataclass(kw_only=True)
class Options(DocumentOptions, ServerOptions):
    data_path: list[str] = option(REQUIRED, "folders of documents, or single files", positional=True, alias="input_dir")
    output_path: Path = option(Path("data/sft_qa.jsonl"), "JSONL file to write, or to continue")
    chunk_size: int = option(1500, "most characters of a document in one request", at_least=2)
    num_questions: int = option(3, "most questions on each chunk", at_least=1, at_most=20)
    max_chunks: int | None = option(None, "send only the first N chunks, to see what it costs and gives", at_least=1)


def request(chunk: Chunk, count: int) -> Request:
    prompt = (
        f"Write up to {count} question(s) that the passage below answers, with their answers, in its language. "
        "The reader will not see the passage: each question must name its subject, and no answer may mention the "
        "passage or go beyond it. If it holds nothing worth asking, give an empty list.\n\n"
        f"<passage>\n{chunk.text}\n</passage>"
    )
    return Request(prompt, chunk.source, count)


def main(options: Options) -> Path:
    chunks = islice(read_chunks(options.data_path, options, ignore=options.output_path), options.max_chunks)
    requests = (request(chunk, options.num_questions) for chunk in chunks)
    collect(requests, options.output_path, options, from_files=True)
    return options.output_path


if __name__ == "__main__":
    run(main, Options)

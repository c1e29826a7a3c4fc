"""Feed a language model on several ranks: mix code and prose, tokenise, pack, and resume. Needs tokenizers>=1.

python language_model_feed.py --steps 100 --ranks 4 --state feed.state
python language_model_feed.py --steps 100 --ranks 2 --state feed.state   # the next 100 batches, as 4 ranks would get

The ranks take turns in this one process. In a real job each has its own, and one of them gathers and merges the states.

Both corpora come with Python: the source of its standard library, and the language reference that `help()` shows.
GPT-2's tokenizer, by OpenAI, is downloaded from Hugging Face on first use.
"""

import argparse
import asyncio
import contextlib
import glob
import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import asyncpipe as ap

LENGTH = 256  # tokens in a row
ROWS = 8  # in the batch of all ranks together
PARTITIONS = 8  # fixed for the job; every number of ranks that divides it gets the same batches
CHUNK = 600  # characters in a document, so that the weights, which count documents, are near the shares of the text

Batch = dict[str, np.ndarray]


def documents(lines: ap.Dataset[str]) -> ap.Dataset[str]:
    return lines.batch_by_size(CHUNK, collate="\n".join)


def code_in(path: str) -> ap.Dataset[str]:
    return documents(ap.read_text(path))


def prose_on(topic: str) -> ap.Dataset[str]:
    return documents(ap.from_items(topics[topic].splitlines()))


def make_batches(tokenizer: CompiledTokenizer, prose_share: float, ranks: int, rank: int) -> ap.Dataset[Batch]:
    end_of_text = tokenizer.token_to_id("<|endoftext|>")

    def tokenize(texts: list[str]) -> list[np.ndarray]:
        return [np.array([*encoding.ids, end_of_text], np.int32) for encoding in tokenizer.encode_batch(texts)]

    def rows(partition: int) -> ap.Dataset[Batch]:
        """A partition reads its own part of each corpus, so no file is read or tokenised twice."""
        files = ap.list_files(f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py").shard(PARTITIONS, partition)
        code = files.shuffle(seed=0).interleave(code_in, cycle_length=2)
        prose = ap.from_items(sorted(topics)).shard(PARTITIONS, partition).shuffle(seed=0).interleave(prose_on, 2)
        return (
            # Each corpus starts again when it runs out, in a new order, so the mixture keeps its weights for ever.
            ap.sample_from_datasets([code.repeat(), prose.repeat()], [1 - prose_share, prose_share], seed=0)
            .shuffle(32, seed=0)
            # One call tokenises many documents. They go on singly, so a state may be saved between any two.
            .map_batches(tokenize, 64, num_parallel_calls=ap.AUTOTUNE)
            .pack(LENGTH, num_bins=16, padding_value=end_of_text)
        )

    own = ap.from_partitions(rows, PARTITIONS, shard=(ranks, rank), num_parallel_calls=ap.AUTOTUNE)
    return own.batch(ROWS // ranks).prefetch()


def describe(batches: list[Batch]) -> str:
    """A model would take `values` as its input, keep attention within equal `segment_ids`, and embed `positions`."""
    segments = np.concatenate([batch["segment_ids"] for batch in batches])
    checksum = zlib.crc32(b"".join(sorted(row.tobytes() for batch in batches for row in batch["values"])))
    return f"{segments.max(axis=1).sum():>3} segments, {(segments > 0).mean():4.0%} full, checksum {checksum:08x}"


async def main(steps: int, ranks: int, state_file: Path | None, prose_share: float, tokenizer_name: str) -> None:
    local = Path(tokenizer_name).is_file()
    tokenizer = (Tokenizer.from_file if local else Tokenizer.from_pretrained)(tokenizer_name).compile()
    state = state_file.read_bytes() if state_file and state_file.exists() else None
    async with contextlib.AsyncExitStack() as stack:
        feeds = [make_batches(tokenizer, prose_share, ranks, rank).enumerate(1) for rank in range(ranks)]
        iterators = [await stack.enter_async_context(feed.open(state=state)) for feed in feeds]
        for _ in range(steps):
            numbers, batches = zip(*[await anext(iterator) for iterator in iterators], strict=True)
            opening = tokenizer.decode(batches[0]["values"][0, :12].tolist())
            print(f"step {numbers[0]:>4}: {describe(list(batches))}  {opening[:40]!a}")
        state = ap.merge_states(iterator.save() for iterator in iterators)
    if state_file:
        state_file.write_bytes(state)
        print(f"saved {len(state)} bytes in {state_file}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=1, help="may change on resume")
    parser.add_argument("--state", type=Path, help="go on from this file if it exists, and save to it at the end")
    parser.add_argument("--prose", type=float, default=0.3, help="its share of the documents; may change on resume")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a model's name, or a tokenizer.json")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.steps, arguments.ranks, arguments.state, arguments.prose, arguments.tokenizer))

"""Feed a language model: mix code and prose by weight, tokenise, pack into rows, and resume. Needs tokenizers>=1.

python language_model_feed.py --steps 100 --state feed.state   # run it again to get the next 100 batches

Both corpora come with Python: the source of its standard library, and the language reference that `help()` shows.
GPT-2's tokenizer, by OpenAI, is downloaded from Hugging Face on first use.
"""

import argparse
import asyncio
import glob
import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import asyncpipe as ap

LENGTH = 256  # tokens in a row
ROWS = 8  # in a batch
CHUNK = 600  # characters in a document, so that the weights, which count documents, are near the shares of the text


def documents(lines: ap.Dataset[str]) -> ap.Dataset[str]:
    return lines.batch_by_size(CHUNK, collate="\n".join)


def code_in(path: str) -> ap.Dataset[str]:
    return documents(ap.read_text(path))


def prose_on(topic: str) -> ap.Dataset[str]:
    return documents(ap.from_items(topics[topic].splitlines()))


def make_batches(tokenizer: CompiledTokenizer, prose_share: float) -> ap.Dataset[dict[str, np.ndarray]]:
    end_of_text = tokenizer.token_to_id("<|endoftext|>")

    def tokenize(texts: list[str]) -> list[np.ndarray]:
        return [np.array([*encoding.ids, end_of_text], np.int32) for encoding in tokenizer.encode_batch(texts)]

    files = ap.list_files(f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py")
    code = files.shuffle(seed=0).interleave(code_in, cycle_length=8, num_parallel_calls=ap.AUTOTUNE)
    prose = ap.from_items(sorted(topics)).shuffle(seed=0).interleave(prose_on, cycle_length=8)
    return (
        # Each corpus starts again when it runs out, in a new order, so the mixture keeps its weights for ever.
        ap.sample_from_datasets([code.repeat(), prose.repeat()], [1 - prose_share, prose_share], seed=0)
        .shuffle(256, seed=0)
        # One call tokenises many documents. They go on singly, so a state may be saved between any two.
        .map_batches(tokenize, 64, num_parallel_calls=ap.AUTOTUNE)
        .pack(LENGTH, num_bins=16, padding_value=end_of_text)
        .batch(ROWS)
        .prefetch()
    )


def describe(batch: dict[str, np.ndarray]) -> str:
    """A model would take `values` as its input, keep attention within equal `segment_ids`, and embed `positions`."""
    segments = batch["segment_ids"]
    checksum = zlib.crc32(batch["values"].tobytes())
    return f"{segments.max(axis=1).sum():>3} segments, {(segments > 0).mean():4.0%} full, checksum {checksum:08x}"


async def main(steps: int, state_file: Path | None, prose_share: float, tokenizer_name: str) -> None:
    local = Path(tokenizer_name).is_file()
    tokenizer = (Tokenizer.from_file if local else Tokenizer.from_pretrained)(tokenizer_name).compile()
    state = state_file.read_bytes() if state_file and state_file.exists() else None
    async with make_batches(tokenizer, prose_share).enumerate(1).open(state=state) as batches:
        for _ in range(steps):
            step, batch = await anext(batches)
            opening = tokenizer.decode(batch["values"][0, :12].tolist())
            print(f"step {step:>4}: {describe(batch)}  {opening[:40]!a}")
        state = batches.save()
    if state_file:
        state_file.write_bytes(state)
        print(f"saved {len(state)} bytes in {state_file}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--state", type=Path, help="go on from this file if it exists, and save to it at the end")
    parser.add_argument("--prose", type=float, default=0.3, help="its share of the documents; may change on resume")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a model's name, or a tokenizer.json")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.steps, arguments.state, arguments.prose, arguments.tokenizer))

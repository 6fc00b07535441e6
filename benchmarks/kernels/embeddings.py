"""A masked mean against sentence-transformers' pooling, on real output of all-MiniLM-L6-v2."""

import functools
import random
import statistics
import textwrap

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

from poolserve import Descriptor

from ..tables import print_header, print_row
from ..timing import measure_interleaved
from .local_api import create_local_api, warm_up

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKEN_MEAN = Descriptor(reduction="average", layout="NWC", empty=0)
BATCHES = [(1, 12), (8, 30), (32, 12), (32, 60), (128, 30), (32, 180)]  # Sentences, most words.


def create_sentences(count, max_word_count):
    """Return `count` excerpts of different lengths from a standard library module's docstrings."""
    rng, words = random.Random(0), (statistics.__doc__ + textwrap.TextWrapper.__doc__).split()
    starts = [rng.randrange(len(words) - max_word_count) for _ in range(count)]
    return [" ".join(words[start:][: rng.randint(3, max_word_count)]) for start in starts]


@functools.cache
def load_model():
    return SentenceTransformer(MODEL_NAME, device="cpu")


@torch.no_grad()
def embed_tokens(sentences):
    """Return the padded token embeddings of `sentences`, and their int64 attention mask."""
    model = load_model()
    features = model[0](model.preprocess(sentences))
    return features["token_embeddings"], features["attention_mask"]


def create_baseline_call(tokens, mask, mode="mean"):
    pooling = Pooling(tokens.shape[-1], mode)
    features = {"token_embeddings": tokens, "attention_mask": mask}
    return lambda: pooling.forward(dict(features))["sentence_embedding"]


@torch.inference_mode()
def main():
    inputs = [embed_tokens(create_sentences(*batch)) for batch in BATCHES]
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        api, speedups = create_local_api(thread_count), []
        print_header(f"{thread_count} thread(s)", "µs", "sentence-transformers", "speed-up")
        for tokens, mask in inputs:
            call = warm_up(api, functools.partial(api.pool_masked, tokens, mask, TOKEN_MEAN))
            seconds, baseline_seconds = measure_interleaved(
                call, create_baseline_call(tokens, mask), delay_seconds=0.05 * (thread_count > 1)
            )
            speedups.append(baseline_seconds / seconds)
            print_row(str(tuple(tokens.shape)), seconds * 1e6, baseline_seconds * 1e6, speedups[-1])
        print(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()

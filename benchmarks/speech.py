"""A base-size Wav2Vec2 with layer norm, on utterances of 2 to 15 seconds: python -m benchmarks.speech"""

import copy
import random

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import ragged_compile
from benchmarks.timing import compare, per_batch

SAMPLE_RATE, UTTERANCES, ROUNDS = 16_000, 8, 3


def main() -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    lengths = torch.tensor([rng.randint(2 * SAMPLE_RATE, 15 * SAMPLE_RATE) for _ in range(UTTERANCES)])
    keep = torch.arange(int(lengths.max())) < lengths[:, None]
    batch = {"input_values": torch.randn(keep.shape) * keep, "attention_mask": keep.long()}
    eager = Wav2Vec2ForCTC(Wav2Vec2Config(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True)).eval()
    packed = ragged_compile.compile(copy.deepcopy(eager), strict=True)
    got, want = (model(**batch).logits for model in (packed, eager))
    real = torch.arange(got.shape[1]) < eager._get_feat_extract_output_lengths(lengths)[:, None]
    share, difference = keep.float().mean(), (got - want)[real].abs().max()
    print(f"{share:.0%} of the samples are real, which allows {1 / share:.2f}x. Largest difference: {difference:.1e}")
    compare({"padded eager": per_batch(eager, [batch]), "ragged_compile": per_batch(packed, [batch])}, ROUNDS, False)


if __name__ == "__main__":
    with torch.no_grad():
        main()

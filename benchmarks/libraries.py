"""`encode` and `predict` end to end, tokenising included: python -m benchmarks.libraries"""

import copy
import functools

from sentence_transformers import CrossEncoder, SentenceTransformer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import compare


def main() -> None:
    texts = workload.corpus()
    for title, model, method, inputs in (
        ("SentenceTransformer.encode", SentenceTransformer(workload.MINILM), "encode", texts),
        ("CrossEncoder.predict", CrossEncoder(workload.RERANKER, max_length=256), "predict", workload.pairs(texts)),
    ):
        models = {"eager": model, "ragged_compile": ragged_compile.compile(copy.deepcopy(model), strict=True)}
        difference = abs(
            getattr(model, method)(inputs[:64]) - getattr(models["ragged_compile"], method)(inputs[:64])
        ).max()
        print(f"{title}, {len(inputs)} inputs, largest difference {difference:.1e}")
        compare(
            {name: functools.partial(getattr(each, method), inputs) for name, each in models.items()}, 2, warm=False
        )


if __name__ == "__main__":
    main()

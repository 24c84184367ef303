"""Semantic search with sentence-transformers: embed a corpus, then rerank the best hits."""

from sentence_transformers import CrossEncoder, SentenceTransformer

import ragged_compile

DOCUMENTS = [
    "Paris is the capital of France.",
    "Bees dance.",
    "The mitochondrion makes most of a cell's energy, which it stores in molecules of adenosine triphosphate.",
    "Lyon lies where the Rhone meets the Saone, and was once the capital of the Gauls.",
    "Tides follow the moon.",
]
QUERIES = ["What is the capital of France?", "Where does a cell get its energy?"]


def main(**options):
    embedder = ragged_compile.compile(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"), **options)
    reranker = ragged_compile.compile(CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), **options)

    scores = embedder.similarity(embedder.encode(QUERIES), embedder.encode(DOCUMENTS))
    for query, row in zip(QUERIES, scores, strict=True):
        hits = [DOCUMENTS[index] for index in row.topk(3).indices]
        print(query, "->", hits[reranker.rank(query, hits)[0]["corpus_id"]])
    print("packed calls:", [ragged_compile.stats(model).packed_calls for model in (embedder, reranker)])


if __name__ == "__main__":
    main()

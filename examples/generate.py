"""Generation from left-padded prompts. The prefill skips the padding, and later steps skip its cached keys."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import ragged_compile

NAME = "distilbert/distilgpt2"
PROMPTS = ["The sea", "It was a bright cold day in April, and the clocks in every tower of the old town were"]


def main(**options):
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(NAME)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    padded = model.generate(**batch, **settings)

    packed = ragged_compile.compile(model, **options).generate(**batch, **settings)  # prefill_chunk_size works too
    print(*tokenizer.batch_decode(packed, skip_special_tokens=True), sep="\n")
    stats = ragged_compile.stats(model)
    print(f"same tokens: {packed.equal(padded)}; computed {stats.packed_tokens} of {stats.padded_tokens}")


if __name__ == "__main__":
    main()

"""Supervised fine-tuning with TRL. One line differs from TRL's own example."""

import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import ragged_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(**options):
    model = ragged_compile.compile(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), **options)
    texts = [f"Count to {last}: {', '.join(map(str, range(1, last + 1)))}." for last in (2, 19, 4, 3, 11, 2, 6, 5) * 3]
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(folder, num_train_epochs=1, bf16=False, save_strategy="no", report_to=[])
        result = SFTTrainer(model, settings, train_dataset=Dataset.from_dict({"text": texts})).train()
    print(f"loss {result.training_loss:.2f}; packed steps: {ragged_compile.stats(model).packed_calls}")


if __name__ == "__main__":
    main()

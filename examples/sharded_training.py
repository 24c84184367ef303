"""Training under FSDP2: torchrun --standalone --nproc-per-node 2 -m examples.sharded_training"""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import ragged_compile

NAME = "distilbert/distilgpt2"


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = dist.init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    model = ragged_compile.compile(AutoModelForCausalLM.from_pretrained(NAME, use_cache=False).train())
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for step in range(3):  # each rank has lengths of its own
        texts = ["Ready, steady, go. " * (1 + (row + step) * (1 + dist.get_rank()) % 7) for row in range(4)]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"rank {dist.get_rank()}: loss {loss.item():.2f}; packed steps: {ragged_compile.stats(model).packed_calls}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

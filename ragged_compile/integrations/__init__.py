"""The little that we know about particular libraries, such as transformers and FSDP2. The passes use none of it."""

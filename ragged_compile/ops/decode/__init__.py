"""The ops of a decode step, which has one new token for each sequence and attends over a cache."""

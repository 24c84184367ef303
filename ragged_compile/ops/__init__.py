"""Private. What a rewritten graph calls: select, plan, pack, run and unpack."""

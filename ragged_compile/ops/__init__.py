"""The ops that a rewritten graph calls: select, plan, pack, run and unpack, and the packed forms of other ops."""

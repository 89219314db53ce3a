"""Why a call missed the cache. Nothing here does I/O.

`comparing` finds the blocks that differ between two requests, `diffs` the characters, and `stamps`
the clocks and ids among them. `causes` is the table that turns such signs into a cause, `fixes` has
the advice, and `loss` the price. The rest serves `keepwarm explain` and `keepwarm check`.
"""

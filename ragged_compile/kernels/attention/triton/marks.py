"""The bits that tell the planner on the device what each mask says of each token."""

import enum


class Mark(enum.IntFlag):
    """What one mask says of one token."""

    PACKED = 1  # The token gets a packed row.
    KEY = 2  # Queries can see it. Such a token is always packed.
    ASKS = 4  # It is a query. Any other token gets an empty interval.
    MUST_SEE = 8  # The call can't run packed if this token sees no key.

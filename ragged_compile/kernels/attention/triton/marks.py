"""The bits by which the planner on the device is told what each mask says of each token."""

import enum


class Mark(enum.IntFlag):
    """What one mask says of one token."""

    PACKED = 1
    KEY = 2  # it can be seen; such a token is always packed
    ASKS = 4
    MUST_SEE = 8  # the call can't run packed if it sees no key

"""The fields of an entry: the float64 vector that says what a microbatch adds to a step's loss.

The mean loss is TOTAL / DIVISOR. INCOMING is the gradient that reached the loss, over the one that
should have. That is 1, so in a sum of entries it tells how many there were.
"""

FIELDS = 4
TOTAL, DIVISOR, WEIGHT, INCOMING = range(FIELDS)

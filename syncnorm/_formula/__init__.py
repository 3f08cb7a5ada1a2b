"""Shows that another library's `forward` is a plain formula, and finds all that it reads.

Python itself runs the function, but on stand-ins that know a table of ops and refuse all else. So
nothing of the user's is touched. `code` accepts the function's instructions, `objects` stands in
for what it reads, `tensors` for what it computes, and `reads` notices a later change.
"""


class NotPlainError(Exception):
    """What a forward does that a plain formula does not. It completes "its forward ..."."""

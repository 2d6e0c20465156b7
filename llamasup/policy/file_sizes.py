"""Predicts how large a conversation's file is, for a cache whose size is not in proportion to its tokens.

A sliding or recurrent cache has a large part whose size is fixed. Each of its checkpoints has such a part too. The size
of a short conversation's file therefore says little about the size of a long one's.
"""


class FileSizes:
    """Remembers the file sizes of some of one model's saved conversations, and interpolates between them.

    Files are grouped by their number of tokens, in ranges from one power of two to the next. Only the latest file of
    each range is remembered.
    """

    def __init__(self) -> None:
        self._known: list[tuple[int, int]] = []  # the tokens and bytes of each file, the shortest first

    @property
    def are_known(self) -> bool:
        return bool(self._known)

    def on_file(self, tokens: int, size_bytes: int) -> None:
        others = [(length, size) for length, size in self._known if length.bit_length() != tokens.bit_length()]
        self._known = sorted([*others, (tokens, size_bytes)])

    def predict(self, tokens: int, *, errs_high: bool) -> float:
        """Returns the expected size in bytes of a file of `tokens` tokens, or zero if no file is known.

        If `tokens` is more than the longest known file has, the result is that file's size, which is a lower bound.
        With `errs_high`, that size is scaled up in proportion to the tokens instead.
        """
        shorter_tokens = 0
        shorter_bytes = 0
        for length, size in self._known:
            if tokens <= length:
                share = (tokens - shorter_tokens) / (length - shorter_tokens)
                return shorter_bytes + share * (size - shorter_bytes)
            shorter_tokens = length
            shorter_bytes = size
        if errs_high and shorter_tokens:
            return shorter_bytes * tokens / shorter_tokens
        return shorter_bytes

"""A fuzzer's bytes as choices, so that a small change of input is a small change of case."""


class Draw:
    def __init__(self, data):
        self._data, self._at = data, 0

    def bytes(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        """Zero once the bytes have run out, which ends every recursion."""
        return int.from_bytes(self.bytes(1 if limit <= 256 else 3)) % limit

    def one_in(self, odds):
        return self.below(odds) == odds - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def several(self, most, make):
        return [make() for _ in range(self.below(most + 1))]

    def damaged(self, data, scraps):
        """`data` with a few bytes replaced, mostly at its punctuation."""
        at = self.below(len(data) + 1)
        at = max(data.find(self.pick(scraps), at), 0) or at
        new = self.pick(scraps) if self.below(4) else self.bytes(self.below(6))
        return data[:at] + new + data[at + self.pick((0, 1, 2, 9, len(data))) :]

    def pieces(self, data):
        if len(data) < 600 and self.one_in(4):
            return [data[at : at + 1] for at in range(len(data))]
        cuts = sorted(self.several(6, lambda: self.below(len(data) + 1)))
        return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]

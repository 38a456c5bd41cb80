"""Predicts what a call will use from its size, by what recent calls of the same kind have used."""

import threading

from fanfold_consumers.ports.quotas import RequestSize

_DECAY = 0.98
_EXCESS_DECAY = 0.999
_BYTES_PER_TOKEN = 4
# A request may name a file or an earlier conversation, so until some have been answered its size says little.
_UNSEEN_TOKENS = 100_000
_UNSEEN_DECAY = 0.7


class Estimator:
    def __init__(self) -> None:
        self.excess_dollars = 0.0
        """The most that a call has lately cost beyond its `seen_ceiling`, as for a tool's fees."""
        self.lacks_price = False
        """Whether a call has reported usage for which there is no price."""
        self._weight = self._guessed_input = self._input = self._output = 0.0
        self._excess_input = self._excess_output = 0.0
        self._unseen = float(_UNSEEN_TOKENS)
        self._lock = threading.Lock()

    @property
    def has_learned(self) -> bool:
        return self._weight > 0

    def learn(self, size: RequestSize, input_tokens: int, output_tokens: int) -> None:
        with self._lock:
            self._guessed_input = self._guessed_input * _DECAY + max(size.input_tokens, 1)
            self._input = self._input * _DECAY + input_tokens
            self._output = self._output * _DECAY + output_tokens
            beyond = input_tokens - size.input_tokens * _BYTES_PER_TOKEN, output_tokens - size.guessed_output_tokens
            self._excess_input = max(self._excess_input * _EXCESS_DECAY, beyond[0])
            self._excess_output = max(self._excess_output * _EXCESS_DECAY, beyond[1])
            self._unseen *= _UNSEEN_DECAY
            self._weight = self._weight * _DECAY + 1

    def learn_excess(self, dollars: float) -> None:
        self.excess_dollars = max(self.excess_dollars * _EXCESS_DECAY, dollars)

    def likely(self, size: RequestSize) -> tuple[float, float]:
        """Input and output tokens."""
        with self._lock:
            if not self._weight:
                return size.input_tokens, size.guessed_output_tokens
            output = self._output / self._weight
            if size.max_output_tokens is not None:
                output = min(output, self.most_output(size))
            return max(size.input_tokens, 1) * self._input / self._guessed_input, output

    def most_output(self, size: RequestSize) -> float:
        """Some providers do not hold reasoning to the request's limit."""
        return size.guessed_output_tokens + self._excess_output

    def ceiling(self, size: RequestSize) -> tuple[float, float]:
        """`seen_ceiling`, with room for a surprise while only a few calls have been answered."""
        input_tokens, output_tokens = self.seen_ceiling(size)
        return input_tokens + self._unseen, output_tokens

    def seen_ceiling(self, size: RequestSize) -> tuple[float, float]:
        """No text has more tokens than bytes."""
        return size.input_tokens * _BYTES_PER_TOKEN + self._excess_input, self.most_output(size)

"""What each `effort` of FittedPress spends."""

from dataclasses import dataclass

from kvpress_like.model.activations import activation_bytes, gradient_bytes
from kvpress_like.model.runner import Runner


@dataclass(frozen=True)
class Effort:
    answers: tuple[int, int]
    """The fewest and the most tokens that an exchange quotes. Longer answers need fewer questions."""
    segment: int
    """The tokens of a segment's own exchanges. This bounds the fit's memory."""
    others: tuple[int, int]
    """The fewest and the most exchanges on the rest of the context that join a segment's. They teach its entries to
    stay out."""
    queries: int
    """The most reference queries that a KV head is fitted on in one segment."""
    ridge: float
    """Multiplies the press's `ridge`, since a fit on more queries needs less of it."""
    shared: int
    """A segment also refits this many earlier entries of a head: those that its queries attend to most."""
    shrink: float
    """The least share that a round of pruning keeps: two entries that can stand in for each other both look cheap."""
    minibatch: int
    """The queries of one step of gradient descent."""
    crowded: int
    """Keys do not move in a head with more new entries than this. It would gain little, at most of the cost."""
    sample: int
    """The tokens of the backward pass that says how much each layer matters."""

    def working_bytes(self, runner: Runner, n_tokens: int, offered: float) -> int:
        """For the backward pass, or for one segment in which this share of the entries are candidates."""
        n_read = min(2 * n_tokens, self.segment * 9 // 8)  # exchanges have about twice the tokens that they quote
        width, segment = self.shared + int(offered * n_read / 2), activation_bytes(runner, n_read)
        for spec in (runner.specs[i] for i in runner.pressed):
            size = spec.key_size + spec.value_size
            segment += spec.n_heads * (
                min(self.queries, spec.group * n_read) * 2 * size + 4 * width * (width + 2 * size)
            )
        return max(segment, gradient_bytes(runner, min(self.sample, n_read)))


# fmt: off
EFFORTS = {
    #                answers    segment others    queries ridge shared shrink minibatch crowded sample
    "low":    Effort((96, 128), 512,    (1, 1),   384,    1,    16,    0.6,   128,      32,     32),
    "medium": Effort((12, 32),  1280,   (6, 20),  1536,   0.5,  64,    0.78,  400,      128,    48),
    "high":   Effort((12, 32),  1280,   (24, 48), 4096,   0.33, 128,   0.85,  1024,     256,    176),
}
# fmt: on

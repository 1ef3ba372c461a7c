"""An image on its way from the tokenizer process, which has decoded and resized it, to the workers' vision tower."""

from dataclasses import dataclass

# The tower takes this many of an image's patches through one layer at a time. That is a piece, and a step has some.
PIECE_PATCHES = 1024


@dataclass(frozen=True)
class Image:
    """What the tower encodes by itself: a whole picture, or for some models one tile of it.

    The prompt has a placeholder for each of its tokens, row by row. Its embeddings take their places.
    """

    start: int  # The position of its first token.
    rows: int
    columns: int
    digest: str  # A hash of its size, its pixels and the request's salt.
    pieces: int  # The tower's layers, times its blocks of `PIECE_PATCHES`.
    work: float  # What encoding it costs, in the token budget's units.
    pixels: bytes = b""  # [3, height, width] bytes of RGB. The workers get them only when they start to encode it.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True)
class Encoding:
    """One step's part in encoding an image: its pieces from `first` up to `end`."""

    image: Image
    first: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == self.image.pieces

    @property
    def work(self) -> float:
        return self.image.work * (self.end - self.first) / self.image.pieces

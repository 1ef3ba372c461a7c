"""How a byte-level vocabulary spells bytes: each printable one as itself, and the others as characters from 256 on."""

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = sorted(set(range(256)) - set(PRINTABLE))
BYTES = {chr(byte): byte for byte in PRINTABLE} | {chr(256 + index): byte for index, byte in enumerate(UNPRINTABLE)}

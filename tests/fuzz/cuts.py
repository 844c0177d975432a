from itertools import pairwise
from random import Random
from zlib import crc32


def cut(data, most=6):
    """The same bytes in several reads. Where they are cut follows from the bytes."""
    rng = Random(crc32(data))
    edges = {0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.randint(1, most)))}
    return [data[start:end] for start, end in pairwise(sorted(edges))]

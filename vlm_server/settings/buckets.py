"""The sizes that graphs are compiled for."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Buckets:
    vision: tuple[int, ...]  # patches
    prefill: tuple[int, ...]  # new tokens of one sequence
    decode: tuple[int, ...]  # sequences; also the head's rows
    context: tuple[int, ...]  # tokens attended to, for a back end that pads them

    def contexts(self, padded: bool) -> tuple[int, ...]:
        return self.context if padded else self.context[-1:]

    def prefill_shapes(self, padded: bool) -> list[tuple[int, int]]:
        """(tokens, context), without those whose tokens would always fit a smaller bucket."""
        contexts = self.contexts(padded)
        return [
            (n, c)
            for c in contexts
            for n in self.prefill
            if n <= smallest_bucket_or_largest(self.prefill, c)
        ]

    def decode_shapes(self, padded: bool) -> list[tuple[int, int]]:
        return [(size, context) for context in self.contexts(padded) for size in self.decode]

    def prefill_pieces(self, start: int, end: int) -> list[tuple[int, int]]:
        """More tokens than the largest bucket holds go through it several times."""
        most = self.prefill[-1]
        return [(first, min(first + most, end)) for first in range(start, end, most)]

    def pack_views(self, patches: Sequence[int], usual: int) -> list[list[int]]:
        """Groups views, by index, for the vision graphs: first fit, largest first.

        A pack may fill the largest bucket within `usual`, or the bucket that its first view needs.
        """
        room = max((size for size in self.vision if size <= usual), default=0)
        packs: list[list[int]] = []
        for index in sorted(range(len(patches)), key=lambda index: -patches[index]):
            for pack in packs:
                capacity = max(room, smallest_bucket(self.vision, patches[pack[0]]))
                if sum(patches[other] for other in pack) + patches[index] <= capacity:
                    pack.append(index)
                    break
            else:
                packs.append([index])
        return packs

    def vision_runs(self, patches: Sequence[int], usual: int) -> list[tuple[int, int]]:
        """For each pack, its bucket and its real rows."""
        sums = (sum(patches[index] for index in pack) for pack in self.pack_views(patches, usual))
        return [(smallest_bucket(self.vision, rows), rows) for rows in sums]

    def graphs(self, padded: bool) -> dict[str, list[str]]:
        """Every graph that is compiled, by kind, as the log and `plan` list them."""
        return {
            "Vision graphs, by patches": list(map(str, self.vision)),
            "Prefill graphs, by tokens x context": list(map(_by, self.prefill_shapes(padded))),
            "Decode graphs, by sequences x context": list(map(_by, self.decode_shapes(padded))),
            "Head graphs, by rows": list(map(str, self.decode)),
        }


def smallest_bucket(sizes: tuple[int, ...], needed: int) -> int:
    """The smallest bucket that holds `needed`."""
    return sizes[bisect.bisect_left(sizes, needed)]


def smallest_bucket_or_largest(sizes: tuple[int, ...], needed: int) -> int:
    return smallest_bucket(sizes, min(needed, sizes[-1]))


def geometric_buckets(first: int, last: int, growth: int) -> tuple[int, ...]:
    return (first, *geometric_buckets(first * growth, last, growth)) if first < last else (last,)


def _by(shape: tuple[int, int]) -> str:
    return f"{shape[0]}x{shape[1]}"

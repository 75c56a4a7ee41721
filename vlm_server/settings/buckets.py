"""The sizes that graphs are compiled for."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Buckets:
    vision: tuple[int, ...]  # patches
    prefill: tuple[int, ...]  # new tokens
    # Rows, one for each sequence and each draft token. The LM head's graphs use these sizes too.
    decode: tuple[int, ...]
    context: tuple[int, ...]  # tokens attended to, for a back end that pads them
    # A pooling model has no decode or head graphs. `decode` sizes its tail and pooling graphs.
    is_pooling: bool = False
    # Rows of the decode graphs for steps with draft tokens, on a back end that has separate ones.
    verify: tuple[int, ...] = ()

    def contexts(self, padded: bool) -> tuple[int, ...]:
        return self.context if padded else self.context[-1:]

    def prefill_shapes(self, padded: bool) -> list[tuple[int, int]]:
        """Lists the (token bucket, context bucket) pairs that get a prefill graph.

        A chunk is never longer than its context. So a pair is left out if a smaller token bucket
        already holds the whole context.
        """
        contexts = self.contexts(padded)
        return [
            (n, c)
            for c in contexts
            for n in self.prefill
            if n <= smallest_bucket_or_largest(self.prefill, c)
        ]

    def decode_shapes(self, padded: bool) -> list[tuple[int, int]]:
        return [] if self.is_pooling else self.tail_shapes(padded)

    def tail_shapes(self, padded: bool) -> list[tuple[int, int]]:
        return [(size, context) for context in self.contexts(padded) for size in self.decode]

    def verify_shapes(self, padded: bool) -> list[tuple[int, int]]:
        return [(size, context) for context in self.contexts(padded) for size in self.verify]

    def prefill_pieces(
        self, start: int, end: int, spans: Sequence[tuple[int, int]] = (), size: int = 0
    ) -> list[tuple[int, int]]:
        """Splits a range of tokens into pieces of at most `size`, or the largest prefill bucket.

        No piece ends inside one of `spans`, each of which is a first token and an end.
        """
        pieces = []
        while start < end:
            cut = min(start + (size or self.prefill[-1]), end)
            cut = next((first for first, last in spans if first < cut < last), cut)
            if cut <= start:
                raise IndexError(f"the span at token {cut} does not fit in its chunk or a bucket")
            pieces.append((start, cut))
            start = cut
        return pieces

    def pack_views(self, patches: Sequence[int], batch_patches: int) -> list[list[int]]:
        """Groups views, by index, for the vision graphs: first fit, largest first.

        A pack may fill the largest bucket of at most `batch_patches`, or the bucket that its first
        view needs if that is larger.
        """
        usual_capacity = max((size for size in self.vision if size <= batch_patches), default=0)
        packs: list[list[int]] = []
        for index in sorted(range(len(patches)), key=lambda index: -patches[index]):
            for pack in packs:
                capacity = max(usual_capacity, smallest_bucket(self.vision, patches[pack[0]]))
                if sum(patches[other] for other in pack) + patches[index] <= capacity:
                    pack.append(index)
                    break
            else:
                packs.append([index])
        return packs

    def vision_runs(self, patches: Sequence[int], batch_patches: int) -> list[tuple[int, int]]:
        """Returns the bucket size and the number of real patches of each pack of views."""
        sums = (
            sum(patches[index] for index in pack)
            for pack in self.pack_views(patches, batch_patches)
        )
        return [(smallest_bucket(self.vision, rows), rows) for rows in sums]

    def graphs(
        self, padded: bool, has_tail: bool, has_penalty_graphs: bool, small_top_k: int | None
    ) -> dict[str, list[str]]:
        """Lists the compiled shapes of each kind of graph, as the log and `plan` show them."""
        rows = list(map(str, self.decode))
        decode = list(map(_format_shape, self.tail_shapes(padded)))
        verify = list(map(_format_shape, self.verify_shapes(padded)))
        tail = {"Tail graphs, by rows x context": decode} if has_tail else {}
        prompts = {
            "Vision graphs, by patches": list(map(str, self.vision)),
            "Prefill graphs, by tokens x context": list(
                map(_format_shape, self.prefill_shapes(padded))
            ),
        }
        if self.is_pooling:
            return prompts | tail | {"Pooling graphs, by rows": rows}
        return prompts | {
            "Decode graphs, by rows x context": decode,
            **({"Verify graphs, by rows x context": verify} if verify else {}),
            **tail,
            **({"Penalty graphs, by rows": rows} if has_penalty_graphs else {}),
            **(
                {"Penalty graphs for drafts, by rows": rows}
                if has_penalty_graphs and verify
                else {}
            ),
            **({f"Head graphs for top_k to {small_top_k}, by rows": rows} if small_top_k else {}),
            "Head graphs, by rows": rows,
        }


def smallest_bucket(sizes: tuple[int, ...], needed: int) -> int:
    """Returns the smallest bucket that holds `needed`."""
    return sizes[bisect.bisect_left(sizes, needed)]


def smallest_bucket_or_largest(sizes: tuple[int, ...], needed: int) -> int:
    return smallest_bucket(sizes, min(needed, sizes[-1]))


def geometric_buckets(first: int, last: int, growth: int) -> tuple[int, ...]:
    return (first, *geometric_buckets(first * growth, last, growth)) if first < last else (last,)


def fine_buckets(first: int, last: int, steps: int) -> tuple[int, ...]:
    """Returns multiples of `first`, in at most `steps` even steps from each size to its double."""
    sizes, size, step = [], first, first
    while size < last:
        sizes.append(size)
        step *= 2 if size == 2 * steps * step else 1
        size += step
    return *sizes, last


def _format_shape(shape: tuple[int, int]) -> str:
    return f"{shape[0]}x{shape[1]}"

"""Sums up how evenly some numbers of threads would share a trace's tasks."""

from collections import defaultdict

from vlm_server.tools.bench.client import Json


def analyse_balance(events: list[Json], thread_counts: tuple[int, ...]) -> Json:
    """Returns the balance of the whole phase, of each stage and of each op."""
    records = [each["args"] | {"op": each["name"]} for each in events if each.get("cat") == "tasks"]
    all_work = sum(each["work"] for each in records)

    def by_threads(group: list[Json]) -> list[Json]:
        return [_balance(group, threads) for threads in thread_counts]

    def rows_by(*keys: str) -> list[Json]:
        groups: dict[tuple[object, ...], list[Json]] = defaultdict(list)
        for record in records:
            groups[tuple(record[key] for key in keys)].append(record)
        rows = (
            {key: group[0][key] for key in keys}
            | {"share_of_work": sum(each["work"] for each in group) / all_work}
            | {"by_threads": by_threads(group)}
            for group in groups.values()
        )
        return sorted(rows, key=lambda row: -row["share_of_work"])

    ops = rows_by("stage", "op", "weight_bytes")
    return {"by_threads": by_threads(records), "stages": rows_by("stage"), "ops": ops}


def _balance(records: list[Json], threads: int) -> Json:
    """Divides the work by threads times the longest path. Without records, that is None."""
    work, path, hand_overs = (
        sum(each[key] for each in records if each["threads"] == threads)
        for key in ("work", "path", "hand_overs")
    )
    return {
        "threads": threads,
        "balance": work / (threads * path) if path else None,
        "work_seconds": work / 1e9,
        "path_seconds": path / 1e9,
        "hand_overs": hand_overs,
    }

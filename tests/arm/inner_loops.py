"""Reads the ARM libraries' machine code, and prints the share of multiplies in each inner loop.

It fails if a product's loops touch the stack, or if `neon` has an instruction that its processors
lack.
"""

import re
import subprocess
import sys
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

LIBRARIES = Path(__file__).resolve().parents[2] / "kernels/cpu"
VARIANTS = "neon", "neon_bf16"
MULTIPLIES = {"fmla", "fmls", "fmul", "sdot", "smmla", "bfdot", "bfmmla"}
BF16_AND_I8MM = re.compile(r"bf(dot|mmla|mlal|cvt)\w*|\w+mmla|usdot|sudot")
BRANCH = re.compile(r"b|b\.\w+|cbn?z|tbn?z")
STACK = re.compile(r"\b(sp|x29)\b")
# Each product's kernels, by their demangled names. ROWS stands for the number of rows.
PRODUCTS = {
    "BF16": r"multiply_rows<ROWS, \d+ul, (float|unsigned short), (Streamed|Shared)Panel",
    "W8A8": r"multiply_rows<ROWS, \d+ul, W8A8Pair",
    "W8A16": r"multiply_groups<ROWS, ",
    "Grouped A8, four bits": r"multiply_stored<GroupedA8, \(Storage\)1, ROWS,",
    "Grouped A8, eight bits": r"multiply_stored<GroupedA8, \(Storage\)2, ROWS,",
    "Attention's scores": r"multiply_rows<ROWS, .*Attention::attend.*lambda\(long\)#2\}",
    "Attention's values": r"multiply_rows<ROWS, .*Attention::attend.*lambda\(long\)#3\}",
    "Adapters": r"shrink_tile<ROWS>",
}


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str


def parse(listing):
    """Returns each function's instructions, by its name."""
    functions = {}
    for line in listing.splitlines():
        if header := re.fullmatch(r"[0-9a-f]+ <(.*)>:", line):
            functions[header[1]] = code = []
        elif found := re.match(r" *([0-9a-f]+):\t(\S+)\s*([^<]*)", line):
            code.append(Instruction(int(found[1], 16), found[2], found[3].strip()))
    return functions


def successors(code):
    at = {each.address: each for each in code}
    graph = {}
    for each in code:
        targets = [] if each.name in ("b", "br", "ret") else [each.address + 4]
        if BRANCH.fullmatch(each.name):
            targets.append(int(each.operands.split()[-1], 16))
        graph[each] = [at[target] for target in targets if target in at]
    return graph


def paths_from(start, graph):
    """Maps each instruction that can follow `start` to the one before it on a shortest path."""
    before, queue = {}, deque([start])
    while queue:
        for following in graph[current := queue.popleft()]:
            if following not in before:
                before[following] = current
                queue.append(following)
    return before


def inner_loops(code):
    """Yields each inner loop that multiplies, and all of the outermost loop around it."""
    graph, reverse, seen = successors(code), defaultdict(list), set()
    for each, targets in graph.items():
        for target in targets:
            reverse[target].append(each)
    for start in code:
        if start.name not in MULTIPLIES or start in seen:
            continue
        if start not in (before := paths_from(start, graph)):
            continue
        loop = [start]
        while before[loop[-1]] != start:
            loop.append(before[loop[-1]])
        if seen.isdisjoint(each for each in loop if each.name in MULTIPLIES):
            yield loop, before.keys() & paths_from(start, reverse).keys()
        seen.update(loop)


def spills(code):
    outer = {each for _, around in inner_loops(code) for each in around}
    return sorted(each for each in outer if STACK.search(each.operands))


def share(code):
    """Returns (multiplies, instructions) for the longest of the loops with the most multiplies."""
    loops = (loop for loop, _ in inner_loops(code))
    counts = [(sum(each.name in MULTIPLIES for each in loop), len(loop)) for loop in loops]
    most = max(counts, default=(0, 0))[0]
    return max((count for count in counts if count[0] == most), default=None)


def kernels_of(functions, pattern):
    """Returns the names of a product's kernels that have a loop, by their number of rows."""
    by_rows = defaultdict(list)
    for name, code in functions.items():
        found = re.match("void " + pattern.replace("ROWS", r"(?P<rows>\d+)"), name)
        if found and share(code):
            by_rows[int(found["rows"])].append(name)
    return by_rows


def lowest_share(functions, names):
    shares = (share(functions[name]) for name in names)
    multiplies, total = min(shares, key=lambda count: count[0] / count[1])
    return f"{multiplies / total:.0%} ({multiplies} of {total})"


def disassemble(variant):
    command = "aarch64-linux-gnu-objdump", "--disassemble", "--demangle", "--no-show-raw-insn"
    return parse(subprocess.check_output([*command, LIBRARIES / f"_{variant}.abi3.so"], text=True))


def main():
    cells, faults, count = defaultdict(list), [], 0
    for variant in VARIANTS:
        functions = disassemble(variant)
        names = {each.name for code in functions.values() for each in code}
        newer = sorted(filter(BF16_AND_I8MM.fullmatch, names))
        if bool(newer) != (variant == "neon_bf16"):
            faults.append(f"{variant}'s BF16 and I8MM instructions are {newer}")
        for product, pattern in PRODUCTS.items():
            kernels = kernels_of(functions, pattern)
            if len(kernels) < 2 or sorted(kernels) != list(range(1, len(kernels) + 1)):
                sys.exit(f"{variant} has loops of {product} only for {sorted(kernels)} rows")
            cells[product] += [lowest_share(functions, kernels[rows]) for rows in (1, len(kernels))]
            for name in (name for names in kernels.values() for name in names):
                count += 1
                if found := spills(functions[name]):
                    faults.append(f"{variant} spills {len(found)} times in {name}: {found[0]}")
    titles = [f"`{variant}`, {rows}" for variant in VARIANTS for rows in ("one row", "full tile")]
    rows = [["Product", *titles], ["---"] * 5, *([name, *row] for name, row in cells.items())]
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    if faults:
        sys.exit("\n".join(faults))
    print(f"No loop of these products' {count} kernels touches the stack.")


if __name__ == "__main__":
    main()

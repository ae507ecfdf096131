"""Read the inner loops of the ARM kernels, and print the table of docs/arm.md: `make arm-loops`.

Usage: arm_loops.py LIBRARY    An aarch64 build with v0 symbol names, which tell the kernels apart.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from common import print_header, print_row, run

LEVELS = ["NEON", "dotprod", "i8mm"]
# For each level, the multiply-adds in each instruction that does its work.
MULTIPLICATIONS = [dict.fromkeys(["smull", "smull2", "smlal", "smlal2", "mul", "mla"], 8), {"sdot": 16}, {"smmla": 32}]


class Instruction(NamedTuple):
    """One line of objdump's disassembly."""

    address: int
    name: str
    operands: str

    def target(self) -> int | None:
        """Where it branches to, if it is a branch."""
        is_branch = re.fullmatch(r"b|b\..*|[ct]bn?z", self.name)
        return int(re.findall(r"([0-9a-f]+) <", self.operands)[0], 16) if is_branch else None


def functions(library: str) -> Iterator[tuple[str, list[Instruction]]]:
    """Disassemble the library, and yield each function's heading and instructions."""
    listing = run("aarch64-linux-gnu-objdump", "--disassemble", "--demangle=rust", "--no-show-raw-insn", library)
    for function in listing.split("\n\n"):
        lines = re.findall(r"^ +([0-9a-f]+):\t(\S+)[ \t]*(.*)$", function, re.MULTILINE)
        yield function.partition("\n")[0], [Instruction(int(at, 16), name, rest) for at, name, rest in lines]


def work(code: list[Instruction], weights: dict[str, int]) -> int:
    """Count the multiply-adds in `code`. Multiplies for addressing or unpacking are told apart by their operands."""
    on_vectors = [step for step in code if step.operands.startswith(("v", "z"))]
    return sum(
        weights.get(step.name, 0) for step in on_vectors if step.name not in ("mul", "mla") or ".8h" in step.operands
    )


def inner_loops(code: list[Instruction], weights: dict[str, int]) -> list[list[Instruction]]:
    """Find the innermost loops that do multiply-adds."""
    spans = {(start, step.address) for step in code if (start := step.target()) is not None and start <= step.address}
    loops = {span: [step for step in code if span[0] <= step.address <= span[1]] for span in spans}
    loops = {span: loop for span, loop in loops.items() if work(loop, weights)}
    return [loop for (a, b), loop in loops.items() if sum(a <= c and d <= b for c, d in loops) == 1]


def describe(loops: list[list[Instruction]], weights: dict[str, int]) -> str:
    """Instructions for each multiply-add in the loops that do the most, and whatever should not be in any loop."""
    most = max(work(loop, weights) for loop in loops)
    cost = max(len(loop) for loop in loops if work(loop, weights) == most) / most
    faults = {
        "calls": max(sum(step.name in ("bl", "blr") for step in loop) for loop in loops),
        "stack": max(sum(bool(re.search(r"\[(sp|x29)", step.operands)) for step in loop) for loop in loops),
        "branches": max(sum(step.target() is not None for step in loop[:-1]) for loop in loops),
    }
    return ", ".join([f"{cost:.2f}", *[f"{fault} {count}" for fault, count in faults.items() if count]])


def type_name(format_type: str) -> str:
    """Name the tensor type behind one of the kernels' Rust types, some of which serve several."""
    numbers = re.findall(r"(?<=[< ])\d+", format_type)
    is_set = "true" in format_type
    if format_type.startswith("Nibbles"):
        return f"Q{4 if numbers == ['16'] else 5}_{int(is_set)}"
    if format_type.startswith("EightGroups"):
        return "Q5_K" if is_set else "Q4_K"
    return "_".join(["Q4_0", *numbers]) if format_type.startswith("Interleaved") else format_type


def main() -> None:
    cells: dict[str, dict[tuple[bool, int], str]] = defaultdict(dict)
    tiles = []
    scalable = {}
    for name, code in functions(sys.argv[1]):
        pattern = r"::with_\w+::<.*kernel<.*formats::\w+::(.+?), [\w:\[\]]*Neon<(\d).*, (true|false)"
        if found := re.search(pattern, name):
            weights = MULTIPLICATIONS[int(found[2])]
            cell = describe(inner_loops(code, weights), weights)
            cells[type_name(found[1])][found[3] == "true", int(found[2])] = cell
        elif re.search(r"with_neon.*multiply_add", name):
            tiles += inner_loops(code, {"fmla": 4})
        elif found := re.search(r"sve::pass_tokens::<(\d), 1, 0>", name):
            [loop] = inner_loops(code, {"sdot": 1})
            scalable["16" if found[1] == "1" else "32"] = [f"{len(loop) / bits:.2f}" for bits in (128, 256, 512)]

    columns = [(False, 0), (False, 1), (False, 2), (True, 0), (True, 1)]
    print_header("Type", *[f"{'Generation' if lone else 'Prompt'}, {LEVELS[level]}" for lone, level in columns])
    for kind in sorted(cells):
        print_row(kind, *[cells[kind].get(column, "") for column in columns])
    # A turn of the SVE loop does 32 multiply-adds in each lane of 32 bits.
    print_header("Weights with one scale", "SVE, 128 bits", "256 bits", "512 bits")
    for group, costs in sorted(scalable.items()):
        print_row(group, *costs)
    print(f"\nThe float tile: {describe(tiles, {'fmla': 4})}")


if __name__ == "__main__":
    main()

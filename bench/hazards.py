"""Find races in a compiled kernel that no interpreter shows.

Hopper's `wgmma` reads its left operand from registers while later instructions run. Writing to those registers before
the product has been waited for changes its result, now and then.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


class Instruction(NamedTuple):
    conditional: bool
    opcode: str
    operands: str


class InFlight(NamedTuple):
    """The registers that unfinished products read: by committed group, oldest first, and of the open group."""

    groups: tuple = ()
    open: frozenset = frozenset()


def _parse(listing):
    program, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(program)
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(@\S+ )?([^\s;]+) ?([^;]*?) ?;", line):
            program.append(Instruction(bool(found[1]), found[2], found[3]))
    if not program:
        raise ValueError("the listing has no instructions")
    return program, labels


def _registers(first, count):
    return frozenset(range(int(first), int(first) + count))


def _written(instruction):
    target = re.match(r"(?:P\w+, )?R(\d+),", instruction.operands)
    if not target or instruction.opcode.startswith(("ST", "ISETP", "FSETP", "R2P", "R2UR", "LDGSTS")):
        return frozenset()
    widths = {r"\.128|88\.4": 4, r"\.64|WIDE|88\.2|CS2R": 2}
    return _registers(target[1], next((n for mark, n in widths.items() if re.search(mark, instruction.opcode)), 1))


def _after(instruction, flight):
    if instruction.opcode[1:].startswith("GMMA"):
        left = re.match(r"R\d+, R(\d+), gdesc", instruction.operands)
        reading = flight.open | (_registers(left[1], 4) if left else frozenset())
        # The hardware counts at most eight groups, which also bounds the search.
        return (
            InFlight((*flight.groups, reading)[-8:])
            if "gsb0" in instruction.operands
            else flight._replace(open=reading)
        )
    if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
        allowed = int(instruction.operands.rpartition("0x")[2], 16)
        return flight._replace(groups=flight.groups[max(0, len(flight.groups) - allowed) :])
    return flight


def overwrites(listing):
    """The instructions of a SASS listing that write to a register in flight, on any path through it."""
    program, labels = _parse(listing)
    found, seen, waiting = set(), set(), [(0, InFlight())]
    while waiting:
        state = place, flight = waiting.pop()
        if state in seen or place == len(program):
            continue
        seen.add(state)
        instruction = program[place]
        if "GMMA" not in instruction.opcode and _written(instruction) & flight.open.union(*flight.groups):
            found.add(place)
        flight = _after(instruction, flight)
        jump = instruction.opcode.startswith("BRA") and re.search(r"\((\.L_x_\d+)\)", instruction.operands)
        if jump:
            waiting.append((labels[jump[1]], flight))
        always = not instruction.conditional and not (jump and "," in instruction.operands)
        if not (always and (jump or instruction.opcode == "EXIT")):
            waiting.append((place + 1, flight))
    return [f"{program[place].opcode} {program[place].operands}" for place in sorted(found)]


def inspect(cubin, tool, *flags):
    """What one of the NVIDIA tools in Triton's wheel prints about a binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, *flags, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def hazards(kernel):
    """`overwrites` for a compiled Triton kernel."""
    return overwrites(inspect(kernel.asm["cubin"], "nvdisasm", "-c")) if "wgmma" in kernel.asm["ptx"] else []

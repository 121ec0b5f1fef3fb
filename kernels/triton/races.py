"""Finds one miscompilation in Triton's GPU IR for Hopper (triton-lang/triton#6691).

A pipelined loop prefetches each load into a ring of shared-memory slots. An asynchronous dot may still be reading this
iteration's slot when the next copy starts, so the ring needs one slot more than there are copies in flight. When the
loaded tile also feeds ordinary arithmetic, Triton leaves that slot out, and results are wrong now and then.
"""

import re
from collections import Counter

_VALUE = re.compile(r"%[\w#$.-]+")
_RING = re.compile(r"ttg\.local_alloc.* : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x")
_WAIT = re.compile(r"warp_group_dot_wait.*pendings = (\d+)")


def racing_rings(ttgir: str) -> list[str]:
    """The rings that a copy overwrites while a dot may be reading them."""
    ring_of: dict[str, str] = {}
    slots, prefetched, found = dict[str, int](), Counter[str](), list[str]()
    in_flight: list[set[str]] = []
    loops: list[int] = []  # the indent of each loop that is open
    for line in ttgir.splitlines():
        indent, values = len(line) - len(line.lstrip()), _VALUE.findall(line.split(" : ")[0])
        rings = {ring_of[value] for value in values if value in ring_of}
        if loops and indent <= loops[-1] and line.lstrip().startswith("}"):
            loops.pop()
        elif depth := _RING.search(line):
            ring_of[values[0]], slots[values[0]], prefetched[values[0]] = values[0], int(depth[1]), 0
        elif "ttg.memdesc_" in line and rings:
            ring_of[values[0]] = rings.pop()
        elif "scf.for" in line:
            loops.append(indent)
        elif wait := _WAIT.search(line):
            in_flight = in_flight[max(0, len(in_flight) - int(wait[1])) :]
        elif "ttng.warp_group_dot " in line and "isAsync = true" in line:
            in_flight.append(rings)
        elif "copy_global_to_local" in line and not loops:
            prefetched.update(rings)
        elif "copy_global_to_local" in line:
            found += [r for r in rings if slots[r] <= prefetched[r] and any(r in dot for dot in in_flight)]
    return found

"""Makes a failing kernel smaller, for as long as it fails in the same way."""

import re
from dataclasses import replace

from tests.differential.compare import find_fault

_GROUP = re.compile(r"\w*[(\[]")


def shrunk(case, fault):
    def still_fails(text):
        found = find_fault(replace(case, text=text), on_gpu=fault.kind == "executor")
        return found and _sort_of(found) == _sort_of(fault)

    text = case.text
    for edits in (_without_lines, _without_operations, _without_lines):
        tried = 0
        while candidates := list(edits(text))[tried:]:
            if still_fails(candidates[0]):
                text = candidates[0]
            else:
                tried += 1
    return replace(case, text=text)


def _sort_of(fault):
    return fault.kind, fault.detail[:20] if fault.kind in ("crash", "refused") else ""


def _without_lines(text):
    """Without one statement of the entry point, or without the head of a block."""
    lines = text.split("\n")
    for first in reversed(range(len(lines))):
        line = lines[first]
        if not line.startswith("  ") or line.strip() == "}" or "@" in line:
            continue
        is_block = line.endswith("{")
        indent = line[: len(line) - len(line.lstrip())]
        last = lines.index(indent + "}", first) if is_block else first
        yield "\n".join(lines[:first] + lines[last + 1 :])
        if is_block:
            inner = [each[2:] for each in lines[first + 1 : last]]
            yield "\n".join(lines[:first] + inner + lines[last + 1 :])


def _without_operations(text):
    """With a call or a bracket replaced by one that is directly inside it."""
    for start, end in _groups(text, text.index("group: vec3u"), len(text), is_deep=True):
        inside = _GROUP.match(text, start).end()
        for first, last in _groups(text, inside, end - 1, is_deep=False):
            yield text[:start] + text[first:last] + text[end:]


def _groups(text, start, end, is_deep):
    while found := _GROUP.search(text, start, end):
        depth, close = 1, found.end()
        while depth:
            depth += (text[close] in "([") - (text[close] in ")]")
            close += 1
        yield found.start(), close
        start = found.end() if is_deep else close

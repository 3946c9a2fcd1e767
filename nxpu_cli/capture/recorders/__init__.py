"""The recorders. They run inside the recorded program, so they import nothing of nxpu.

The Python ones need only Python 3.9 and the standard library.
"""

from importlib.resources import files


def recorder_script(name: str = "recorder.js") -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")

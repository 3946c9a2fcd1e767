"""The recorders. They run inside the recorded program, so they import nothing of nxpu."""

from importlib.resources import files


def recorder_script(name: str = "recorder.js") -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")

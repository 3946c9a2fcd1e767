"""`aot_child.py VENDOR SOC` compiles model.tflite to compiled.tflite, and prints LiteRT's version.

It may run in an environment that has LiteRT and nothing else.
"""

import sys
from importlib import metadata


def main(vendor: str, soc: str) -> None:
    from ai_edge_litert.aot.aot_compile import aot_compile
    from ai_edge_litert.aot.vendors.import_vendor import import_vendor

    print(metadata.version("ai-edge-litert"), flush=True)
    target = import_vendor(vendor).create({"backend_id": vendor, "soc_model": soc}).target
    (model,) = aot_compile("model.tflite", "out", target, keep_going=False).models
    model.save("compiled.tflite", export_only=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

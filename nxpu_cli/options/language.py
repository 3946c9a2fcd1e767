"""The options that turn a one-token step into a language model."""

from __future__ import annotations

import click

from nxpu_cli.options.common import PATH, Assignment, assignments_option, options


def _lengths(_: object, __: object, text: str | None) -> str | list[int] | None:
    if text is None or text == "any":
        return text
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter("expected `any`, or lengths such as 16,128") from None


language_options = options(
    click.option(
        "--prefill",
        metavar="N,...|any",
        callback=_lengths,
        help="From a step for one token, make `decode` and prefills of these lengths.",
    ),
    click.option(
        "--chat",
        type=PATH,
        metavar="GGUF|DIR",
        help="Also write a .litertlm bundle, with the tokenizer and chat template found here.",
    ),
    assignments_option(
        "--role",
        "roles",
        Assignment("NAME=ROLE", str),
        "This port is the tokens, position, length, mask or logits.",
    ),
)

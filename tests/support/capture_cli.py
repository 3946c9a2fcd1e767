"""The command line, in this process."""

from click.testing import CliRunner

from nxpu_cli.main import cli


def nxpu(*arguments, status=0):
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments])
    assert result.exit_code == status, result.output
    return result

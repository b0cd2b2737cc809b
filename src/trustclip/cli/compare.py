"""The `compare` command."""

from collections.abc import Sequence

from trustclip.cli.parser import Parser
from trustclip.runs.comparing import compare


def compare_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run("finished runs, folders of seeds, or checkpoints", nargs="+")
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N", help="for each agent (default: 100)"
    )
    parser.add_argument("--env", help="play on this env id instead of the saved ones")
    options = parser.parse_all(arguments)
    print(compare(options.run, options.episodes, options.env, allow_import=options.allow_import))

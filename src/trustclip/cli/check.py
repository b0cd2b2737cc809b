"""`trustclip check`."""

from collections.abc import Sequence

from trustclip.cli.main import Parser
from trustclip.cli.settings import add_setting_flags, typed_settings
from trustclip.errors import printable
from trustclip.probing.check import check_env
from trustclip.settings.config import PPOConfig


def check_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.usage = "%(prog)s ENV [settings]"
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id")
    title = "settings to train with (a finding that they cure is left out)"
    add_setting_flags(parser, title, PPOConfig.model_fields)
    options = parser.parse_all(arguments)
    findings = check_env(options.env, **typed_settings(options))
    for finding in findings:
        print(f"- {printable(finding)}")
    if not findings:
        print("found nothing that will hurt learning")

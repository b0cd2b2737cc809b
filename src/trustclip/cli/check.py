"""`trustclip check`."""

from collections.abc import Sequence
from pathlib import Path

from trustclip.cli.parser import Parser
from trustclip.cli.settings import add_setting_flags, typed_settings
from trustclip.diagnosis.check import check_env
from trustclip.errors import printable
from trustclip.runs.configure import AUTO, configure
from trustclip.settings.config import PPOConfig


def check_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.usage = "%(prog)s ENV [--config FILE] [settings]"
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id")
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML settings, as in train")
    parser.add_allow_import()
    title = "settings to train with (a finding that they cure is left out)"
    add_setting_flags(parser, title, PPOConfig.model_fields)
    options = parser.parse_all(arguments)
    settings = typed_settings(options)
    run, origin = configure(options.env, options.config, settings, None, True, options.allow_import)
    config = run.algorithm()
    findings = check_env(options.env, None if origin == AUTO else config, **config.explicit())
    for finding in findings:
        print(f"- {printable(finding)}")
    if not findings:
        print("found nothing that will hurt learning")

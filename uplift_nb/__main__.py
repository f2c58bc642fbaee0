"""The `uplift-nb` command."""

import sys

from uplift_nb._core.errors import UpliftError
from uplift_nb._frontends.cli import run
from uplift_nb._frontends.cli.status import REFUSED
from uplift_nb._frontends.commands import command_parser


def main() -> int:
    try:
        options = command_parser().parse_args()
        if options.command == "demo":
            return run.demo()
        if options.command == "run":
            return run.run(options)
        from uplift_nb._frontends.cli import doctor, saved

        if options.command == "doctor":
            return doctor.doctor()
        return saved.report(options) if options.command == "report" else saved.compare(options)
    except UpliftError as error:
        print(f"uplift-nb: {error}", file=sys.stderr)
        return REFUSED


if __name__ == "__main__":
    sys.exit(main())

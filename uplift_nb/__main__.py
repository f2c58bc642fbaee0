"""The `uplift-nb` command."""

import sys

from uplift_nb._cli import doctor, run, saved
from uplift_nb._commands import command_parser
from uplift_nb._core.errors import UpliftError


def main() -> int:
    try:
        options = command_parser().parse_args()
        if options.command == "demo":
            return run.demo()
        if options.command == "doctor":
            return doctor.doctor()
        command = {"report": saved.report, "compare": saved.compare, "run": run.run}
        return command[options.command](options)
    except UpliftError as error:
        print(f"uplift-nb: {error}", file=sys.stderr)
        return run.REFUSED


if __name__ == "__main__":
    sys.exit(main())

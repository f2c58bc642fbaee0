"""The `uplift-nb` command."""

import sys

from uplift_nb._cli import doctor, run
from uplift_nb._commands import command_parser
from uplift_nb._core import targets
from uplift_nb._core.errors import UpliftError

REFUSED = 2


def main() -> int:
    try:
        options = command_parser().parse_args()
        if options.command == "demo":
            return run.demo()
        if options.command == "doctor":
            return doctor.doctor()
        return run.run(options.script, options.json, targets.parse(options.target), options.expose)
    except UpliftError as error:
        print(f"uplift-nb: {error}", file=sys.stderr)
        return REFUSED


if __name__ == "__main__":
    sys.exit(main())

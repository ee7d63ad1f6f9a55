"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from .cli import doctor
from .cli.bench import command as bench


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fused_groupnorm", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="report versions, GPU and cache, and check one call")
    bench_parser = commands.add_parser(
        "bench",
        help="check and time cases beside PyTorch",
        description="Checks each case against float64, then times it beside PyTorch and the floor.",
        allow_abbrev=False,
    )
    bench.add_arguments(bench_parser)
    options = parser.parse_args(arguments)
    return doctor.run() if options.command == "doctor" else bench.run(options, bench_parser)


if __name__ == "__main__":
    sys.exit(main())

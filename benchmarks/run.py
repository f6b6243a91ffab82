"""Reproduce the table and the plot of docs/performance.md. Needs the `benchmarks` extra.

Each comparison is printed on stderr and stored in --results as it ends, replacing any earlier run
of it. The table, on stdout, and the plot are drawn from all that the file holds.
"""

import argparse
import json
import sys
from pathlib import Path

import table
from cases import CASES
from others import PEER_PROTOCOLS
from plot import draw_chart
from problems import FAMILIES, Shape

from parties.storage.store import write_atomically

HERE = Path(__file__).parent


def parse_arguments():
    cases = "\n".join(f"  {name:<10} {case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"cases:\n{cases}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="*", default=list(CASES), choices=CASES, help="with none, only draw")
    add("--size", type=Shape.from_text, metavar="ROWSxCOLUMNS", help="in place of each case's own")
    add("--families", nargs="+", choices=FAMILIES, help="in place of each case's own")
    add("--solvers", nargs="+", choices=["irls", "sgd"], help="where tools are compared")
    add("--triples", default="dealer", choices=PEER_PROTOCOLS)
    add("--repeat", type=int, default=1, help="runs of each tool, of which the median is shown")
    add("--seed", type=int, default=0, help="of the simulated data")
    add("--format", default="csv", choices=["csv", "parquet"], help="of the parties' files")
    add("--megabits", type=float, default=100, help="a second, each way of a slow link")
    add("--round-trip", type=float, default=50, metavar="MS", help="of a slow link")
    add("--data", type=Path, metavar="DIR", help="with the files that problems.py names")
    add("--peer", type=Path, help="SecretFlow's runner, with tuned.json beside it")
    add("--peer-python", default=sys.executable, help="the Python that has SecretFlow")
    add("--results", type=Path, default=HERE / "results.json", metavar="FILE")
    add("--plot", type=Path, metavar="FILE", help="default: in docs/, or beside other --results")
    args = parser.parse_args()
    if args.repeat < 1 or args.megabits <= 0 or args.round_trip < 0:
        parser.error("--repeat and --megabits must be positive, and --round-trip not negative")
    if args.plot is None:  # Another file's figures are not the docs'.
        own = args.results == parser.get_default("results")
        args.plot = (
            HERE.parent / "docs/performance.svg" if own else args.results.with_suffix(".svg")
        )
    return args


def main():
    args, failed = parse_arguments(), False
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name in args.cases:
        for comparison in CASES[name](args):
            results.setdefault(name, {})[comparison.pop("key")] = comparison
            with write_atomically(args.results) as draft:
                draft.write_text(json.dumps(results, indent=1) + "\n")
            print(table.format_comparison(comparison), file=sys.stderr, flush=True)
            failed |= any("failed" in own for own in comparison["tools"].values())
    comparisons = [each for name in CASES for each in results.get(name, {}).values()]
    print(table.format_header(), *map(table.format_comparison, comparisons), sep="\n", flush=True)
    if draw_chart(comparisons, args.plot):
        print(f"The plot is in {args.plot}.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

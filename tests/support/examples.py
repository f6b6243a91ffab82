"""The directory of the example scripts, and a parser for their output."""

import re

from support.paths import ROOT

EXAMPLES = ROOT / "examples"


def parse_numbers(output, prefix):
    """Return the numbers in the last line of `output` that starts with `prefix`."""
    line = re.findall(rf"^{re.escape(prefix)}(.*)", output, re.MULTILINE)[-1]
    return [float(number) for number in re.findall(r"\d+\.?\d*", line.replace(",", ""))]

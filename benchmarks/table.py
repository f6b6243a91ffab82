"""The comparisons of cases.py as one Markdown table."""

_COLUMNS = {
    "Work": "---",
    "Tool": "---",
    "Seconds": "--:",
    "Times ours": "--:",
    "CPU seconds": "--:",
    "MB sent": "--:",
    "Rounds": "--:",
    "Peak MB of each process": "--:",
    "Error": "--:",
    "Notes": "---",
}


def format_row(*cells):
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"


def format_header(columns=_COLUMNS):
    return format_row(*columns) + "\n|" + "|".join(columns.values()) + "|"


def format_comparison(comparison):
    lines, first = [], next(iter(comparison["tools"].values()))
    for name, own in comparison["tools"].items():
        compared = own is not first and "seconds" in own and "seconds" in first
        notes = [
            comparison.get("notes", {}).get(name),
            "solving" in own and f"{_format_number(own['solving'])} s in its `fit`",
            own.get("converged") is False and "Did not converge",
            "failed" in own and f"Failed: {own['failed']}",
        ]
        lines.append(
            format_row(
                "" if lines else comparison["work"],
                name,
                _format_number(own.get("seconds")),
                _format_number(own["seconds"] / first["seconds"]) if compared else "",
                _format_number(own.get("cpu")),
                _format_megabytes(own["sent"]) if "sent" in own else "",
                f"{own['rounds']:,}" if "rounds" in own else "",
                " / ".join(map(_format_megabytes, own.get("peaks", ()))),
                _format_error(own["error"]) if "error" in own else "",
                ". ".join(filter(None, notes)),
            )
        )
    return "\n".join(lines)


def _format_number(value):
    return "" if value is None else f"{value:,.{(value < 1) + (value < 100)}f}"


def _format_error(value):
    return f"{value:.1g}".replace("e-0", "e-") if value < 1 else f"{float(f'{value:.1g}'):,.0f}"


def _format_megabytes(size):
    return f"{size / 1e6:,.{int(size < 1e7)}f}"

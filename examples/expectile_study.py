"""Compare distributed expectile regressions, as Pan, Liu, Liu and Zhao (2022) did.

Paverage, Psingle and OneShot are the paper's methods, Newton is ssglm's default, and Oracle is the
fit to the pooled table. Without a file, this reruns the paper's simulation: 10,000 rows of 50
correlated columns, cut into K sites, under three laws of error. Every site is a process, so K = 40
needs several GB. A repeat takes about two minutes on two cores; the paper has 100.

    python expectile_study.py [--sites 5 20 40] [--repeats 1] [--taus 0.7] [--out DIRECTORY]

With a file, it deals the rows out to the sites at random and compares predictions of body weight:

    python expectile_study.py nhis1994.csv --where "weight < 500"

The plots, of error against rounds, are written to expectile_study.html.
"""

import argparse
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
from formulaic import model_matrix

from ssglm import Federation

LAWS = {
    "normal": lambda rng, x: rng.normal(size=len(x)),
    "chi-square": lambda rng, x: rng.chisquare(3, len(x)),
    "unequal": lambda rng, x: (1 + x[:, 1]) * rng.normal(size=len(x)),
}
COLOURS = {
    "Paverage": "#3579c8",
    "Psingle": "#d9730d",
    "OneShot": "#9a5fc0",
    "Newton": "#1a9850",
    "Oracle": "#555",
}
ROUNDS = 14  # The paper's methods reach Oracle's error within this many, it says.
STYLE = """
body { font: 14px system-ui, sans-serif; max-width: 70rem; margin: 2rem auto }
main { display: grid; grid-template-columns: repeat(3, 1fr); gap: 1em } figure { margin: 0 }
b { margin: 1em } line { stroke: #8883 } polyline { fill: none; stroke-width: 2 }
text { font-size: 11px; text-anchor: middle } text.end { text-anchor: end }
.Oracle { stroke-dasharray: 5 4 }
""" + "".join(f".{name} {{ stroke: {c}; color: {c} }}" for name, c in COLOURS.items())


def fit_pooled(x, y, tau):
    """Asymmetric least squares on the pooled rows."""
    weights, last = np.full(len(y), 0.5), None
    while last is None or not np.array_equal(weights, last):
        beta = np.linalg.solve((x.T * weights) @ x, (x.T * weights) @ y)
        weights, last = np.where(y > x @ beta, tau, 1 - tau), weights
    return beta


def compare_methods(federation, formula, where, taus, x, y, error_of):
    """Yield each method's error after each round. One that has ended stays where it was."""
    paths = {("Oracle", tau): ([fit_pooled(x, y, tau)], False) for tau in taus}
    for name in ("Paverage", "Psingle", "Newton"):
        options = {"method": name.lower(), "max_rounds": ROUNDS, "trace": True}
        for fit in federation.expectile(formula, tau=taus, where=where, **options).fits:
            path = [np.array(list(step.values()), float) for step in fit.trace]
            paths[name, fit.tau] = path, "diverged" in fit.message
            if name == "Paverage":  # Its first round is the mean of the sites' own fits.
                paths["OneShot", fit.tau] = path[:1], False
    for (method, tau), (path, diverged) in paths.items():
        for step in range(1, ROUNDS + 1):
            error = error_of(path[min(step, len(path)) - 1], tau)
            yield {
                "method": method,
                "tau": tau,
                "round": step,
                "error": error,
                "diverged": diverged,
            }


def start_sites(table, sites):
    parts = {f"site{k + 1}": table[k::sites] for k in range(sites)}
    return Federation.local(parts, progress=False)


def run_simulation(args):
    """The error is the distance of the slopes from the true ones."""
    rng, names = np.random.default_rng(0), [f"x{j + 1}" for j in range(args.columns)]
    lags = np.abs(np.subtract.outer(*[np.arange(args.columns)] * 2))
    truths, tables = rng.uniform(-2, 2, (args.repeats, args.columns)), []
    for repeat, truth in enumerate(truths):
        x = rng.multivariate_normal(np.zeros(args.columns), 0.5**lags, args.rows)
        responses = {f"y{k}": x @ truth + law(rng, x) for k, law in enumerate(LAWS.values())}
        tables.append(pd.DataFrame(x, columns=names).assign(repeat=repeat, **responses))
    for sites in args.sites:
        with start_sites(pd.concat(tables), sites) as federation:
            for repeat, table in enumerate(tables):
                x = np.c_[np.ones(args.rows), table[names]]

                def compute_distance(beta, tau, truth=truths[repeat]):
                    return np.linalg.norm(beta[1:] - truth)

                for k, law in enumerate(LAWS):
                    model = f"y{k} ~ {' + '.join(names)}", f"repeat == {repeat}", args.taus
                    found = compare_methods(
                        federation, *model, x, table[f"y{k}"].to_numpy(), compute_distance
                    )
                    yield from ({"data": law, "K": sites, **record} for record in found)


def run_body_weight(args):
    """The error is the root of the mean expectile loss on a held-out fifth of the rows."""
    table = pd.read_csv(args.file)
    table = (table.query(args.where) if args.where else table).sample(frac=1, random_state=0)
    y, x = model_matrix(args.formula, table)
    table, holdout = table.loc[x.index], len(x) // 5
    x, y = x.to_numpy(float), y.to_numpy(float)[:, 0]

    def compute_loss(beta, tau):
        error = y[:holdout] - x[:holdout] @ np.nan_to_num(beta)
        return np.sqrt(np.mean(np.where(error > 0, tau, 1 - tau) * error**2))

    for sites in args.sites:
        with start_sites(table[holdout:], sites) as federation:
            found = compare_methods(
                federation, args.formula, None, args.taus, x[holdout:], y[holdout:], compute_loss
            )
            yield from ({"data": args.file.stem, "K": sites, **record} for record in found)


def summarise_errors(records):
    """Each method's last error, and the round from which its mean is within 1% of Oracle's."""
    keys = ["data", "K", "tau", "method"]
    last = records[records["round"] == ROUNDS].groupby(keys, sort=False)
    table = last.agg(error=("error", "mean"), sd=("error", "std"), diverged=("diverged", "sum"))
    means = records.pivot_table("error", keys, "round")
    far = (means.div(means.xs("Oracle", level="method")) - 1).abs() > 0.01
    rounds = far.iloc[:, ::-1].cummax(axis=1).sum(axis=1) + 1
    return table.assign(rounds=rounds.astype(str).where(rounds <= ROUNDS, "never")).sort_index()


def draw_chart(means):
    """An SVG with a line for each method, of its error against the round."""
    rounds, span = means.index, [means.min().min(), means.max().max()]

    def scale_x(number):
        return np.interp(number, [rounds.min(), rounds.max()], [50, 330])

    def scale_y(error):
        return np.interp(error, span, [200, 10])

    marks = [f'<text x="{scale_x(number):.0f}" y="220">{number}</text>' for number in rounds[::2]]
    marks.append('<text x="190" y="238">Round</text>')
    for error in np.linspace(*span, 5):
        marks.append(
            f'<line x1="50" x2="330" y1="{scale_y(error):.0f}" y2="{scale_y(error):.0f}"/>'
        )
        marks.append(f'<text x="44" y="{scale_y(error) + 4:.0f}" class="end">{error:#.4g}</text>')
    for method in COLOURS:
        points = " ".join(
            f"{scale_x(k):.1f},{scale_y(error):.1f}" for k, error in means[method].items()
        )
        marks.append(f'<polyline class="{method}" points="{points}"/>')
    return f'<svg viewBox="-15 0 355 245">{"".join(marks)}</svg>'


def build_page(records):
    figures = ""
    for (tau, data, sites), panel in records.groupby(["tau", "data", "K"]):
        means = panel.pivot_table("error", "round", "method")
        means = means.clip(upper=2 * means["OneShot"].max() + means["Oracle"].max())
        caption = escape(f"{data}, K = {sites}: error at tau = {tau:g}")
        figures += f"<figure><figcaption>{caption}</figcaption>{draw_chart(means)}</figure>"
    legend = "".join(f'<b class="{name}">{name}</b>' for name in COLOURS)
    return (
        f'<!DOCTYPE html><meta charset="utf-8"><style>{STYLE}</style><p>{legend}</p>'
        f"<main>{figures}</main><p>A method that diverges is cut off at the top of its plot.</p>"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a CSV file, for the body-weight study")
    add("--formula", default="weight ~ height + age + sex + race + educ", help="for the file")
    add("--where", help="the rows of the file to use")
    add("--sites", nargs="+", type=int, default=[5, 20, 40], metavar="K")
    add("--taus", nargs="+", type=float, default=[0.7])
    add("--repeats", type=int, default=1)
    add("--rows", type=int, default=10_000)
    add("--columns", type=int, default=50)
    add("--out", type=Path, default=Path(), metavar="DIRECTORY")
    args = parser.parse_args()
    records = pd.DataFrame(run_body_weight(args) if args.file else run_simulation(args))
    print(summarise_errors(records).to_string(float_format="{:.4f}".format, na_rep=""))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "expectile_study.html").write_text(build_page(records), "utf-8")
    print(f"\nPlots: {args.out / 'expectile_study.html'}")

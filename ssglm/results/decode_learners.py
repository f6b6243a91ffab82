"""Decodes a learner's result from the first site's reply."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from mpc.models.spec.stop import Stop
from parties.wire.conversions import decode_options
from parties.wire.v1 import party_pb2 as wire
from ssglm.results.decode_regressions import Replies, count_bytes_sent, merge_disclosures
from ssglm.results.fit import Seconds, to_finite_or_none
from ssglm.results.learners import BagClassifier, Selection, Subsample

_NEWTON_MESSAGES = {
    Stop.SEPARATION: "did not converge: separation in the rows used; use more, or lower variance",
    Stop.PRECISION: "did not converge: the Hessian cannot be resolved at this precision",
    Stop.LIMIT: "did not converge within the limit of iterations; check for outliers",
}
_DESCENT_MESSAGES = {
    Stop.PRECISION: "stopped where rounding hides any further fall in the loss",
    Stop.LIMIT: "stopped at the limit of steps; raise steps to train further",
}


def _decode_common_fields(job: wire.Job, replies: Replies, seconds: Seconds) -> dict[str, Any]:
    first, options = replies[job.parties[0]], decode_options(job.fit)
    assert options
    stop, counts = Stop(first.stop), first.counts
    messages = _DESCENT_MESSAGES if options.opens_gradients else _NEWTON_MESSAGES
    return {
        "formula": job.fit.model.formula,
        "where": list(job.fit.model.where),
        "options": asdict(options),
        "sites": list(job.parties),
        "rows": counts.used,
        "rows_left_out": counts.table - counts.used,
        "converged": stop is Stop.CONVERGED,
        "message": messages.get(stop, stop.value),
        "iterations": first.iterations,
        "disclosures": merge_disclosures(replies),
        "bytes_sent": count_bytes_sent(replies),
        "seconds": seconds,
        "job": job.id.hex(),
    }


def _read_figures(job: wire.Job, replies: Replies) -> tuple[list[str], dict[str, list[float]]]:
    """Return the column names and the named vectors in the first site's reply."""
    reply = replies[job.parties[0]]
    figures = {name: list(numbers.values) for name, numbers in reply.figures.items()}
    return [column.name for column in reply.columns], figures


def decode_bags(job: wire.Job, replies: Replies, seconds: Seconds) -> BagClassifier:
    names, figures = _read_figures(job, replies)
    return BagClassifier(
        **_decode_common_fields(job, replies, seconds),
        classes=list(replies[job.parties[0]].classes),
        buckets=dict(zip(names, map(int, figures["buckets"]), strict=True)),
    )


def decode_selection(job: wire.Job, replies: Replies, seconds: Seconds) -> Selection:
    names, figures = _read_figures(job, replies)
    return Selection(
        **_decode_common_fields(job, replies, seconds),
        votes=dict(zip(names, figures["votes"], strict=True)),
        selected=[names[int(index)] for index in figures["chosen"]],
    )


def decode_subsample(job: wire.Job, replies: Replies, seconds: Seconds) -> Subsample:
    names, figures = _read_figures(job, replies)
    components, loadings = [f"PC{k + 1}" for k in range(int(figures["kept"][0]))], None
    if "loadings" in figures:
        matrix = np.reshape(figures["loadings"], (-1, len(names))).tolist()
        rows = zip(components, matrix, strict=True)
        loadings = {component: dict(zip(names, row, strict=True)) for component, row in rows}
    kmo, *bartlett = map(to_finite_or_none, figures["tests"])

    def map_to_terms(figure: str, terms: Iterable[str]) -> dict[str, float | None]:
        keys = ["Intercept", *terms]
        values = figures.get(figure, [math.nan] * len(keys))
        return dict(zip(keys, map(to_finite_or_none, values), strict=True))

    return Subsample(
        **_decode_common_fields(job, replies, seconds),
        coefficients=map_to_terms("components", components),
        std_errors=map_to_terms("errors", components),
        column_coefficients=map_to_terms("columns", names),
        withheld="components" not in figures,
        eigenvalues=figures["eigenvalues"],
        loadings=loadings,
        kmo=kmo,
        bartlett=dict(zip(("statistic", "df", "p_value"), bartlett, strict=True)),
    )

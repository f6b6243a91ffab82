"""One result of each kind, from real processes."""

import numpy as np
import pandas as pd

from ssglm import Federation


def compute_sample_results(model_directory):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 3)), columns=["x1", "x2", "x3"])
    table["y"] = rng.poisson(np.exp(0.4 * table.x1 - 0.3 * table.x2))
    table["event"] = (table.y > 0).astype(int)
    table["text"] = np.where(table.y > 1, "red green", "blue green")
    table["id"] = table.index
    parties = {"a": table[["id", "y", "event", "x1"]], "b": table[["id", "x2"]]}
    with Federation.local(parties, id="id", progress=False) as federation:
        results = {
            "gaussian": federation.fit("y ~ x1 + x2", covariance=True, save=model_directory),
            "bernoulli": federation.fit("event ~ x1 + x2", family="bernoulli", holdout=0.4),
            "sweep": federation.sweep("y ~ x1 + x2", powers=[1.3, 1.5, 1.7]),
            "predict": federation.predict(model_directory, to="a"),
        }
    sites = {name: table[index::3] for index, name in enumerate("abc")}
    with Federation.local(sites, progress=False) as federation:
        return results | {
            "expectile": federation.expectile("y ~ x1 + x2", tau=0.8),
            "expectiles": federation.expectile("y ~ x1 + x2", tau=[0.2, 0.8]),
            "subsample": federation.subsample("event ~ x1 + x2 + x3", sampling="all"),
            "bags": federation.bags("event ~ text", model="bernoulli"),
            "select": federation.select("event ~ x1 + x2 + x3", search="all", classifier="none"),
        }


def list_key_paths(value, prefix=""):
    """Yield the dotted path of each JSON key. Disclosure names are pinned by another test."""
    if isinstance(value, list):
        for element in value:
            yield from list_key_paths(element, prefix)
    elif isinstance(value, dict):
        for key, element in value.items():
            if isinstance(key, str):  # A sweep's scores are keyed by data-dependent powers.
                yield prefix + key
                if key != "disclosures":
                    yield from list_key_paths(element, f"{prefix}{key}.")

"""The row-split methods other than regressions, by the name that a job and a policy give each."""

from mpc.models.learners.bags.options import BagOptions
from mpc.models.learners.selection.options import SelectionOptions
from mpc.models.learners.subsampling.options import SubsampleOptions
from mpc.models.spec.settings import Settings

Options = SubsampleOptions | BagOptions | SelectionOptions
LEARNERS: dict[str, type[Options]] = {
    "subsample": SubsampleOptions,
    "bags": BagOptions,
    "select": SelectionOptions,
}
SETTINGS = Settings("bernoulli")  # Those of every such job, which its saved model records.
DESCENT = "descent"  # What a policy must list as well, for a model that opens gradients.

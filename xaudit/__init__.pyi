from . import extend as extend
from . import interpretable as interpretable
from . import metrics as metrics
from .auditing.audit import audit as audit
from .auditing.drift.comparison import compare_audits as compare_audits
from .auditing.measure import measure as measure
from .auditing.reasons.api import compute_reason_codes as compute_reason_codes
from .auditing.reasons.table import summarize_reason_codes as summarize_reason_codes
from .auditing.requirements import assert_passes as assert_passes
from .data.grid.images import mosaics as mosaics
from .data.layouts import Images as Images
from .data.layouts import Series as Series
from .data.layouts import Volumes as Volumes
from .data.text.codec import split_words as split_words
from .data.text.prompt_layout import Prompts as Prompts
from .errors import InputError as InputError
from .explainers.adapters.wrapping import wrap as wrap
from .explainers.api import explain as explain
from .explainers.api import method as method
from .explainers.concepts.latent_dimensions import fit_autoencoder as fit_autoencoder
from .metrics.disentanglement import (
    compute_mutual_information_gap as compute_mutual_information_gap,
)
from .report.plot_api import plot as plot
from .results.audit import AuditResult as AuditResult
from .results.comparison import AuditComparison as AuditComparison
from .results.explanation import Explanation as Explanation
from .serialization.archive import load as load

__version__: str

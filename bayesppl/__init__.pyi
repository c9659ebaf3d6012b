from . import testing as testing
from .analysis.explain.builder import explain as explain
from .analysis.sweep.runner import sweep as sweep
from .api.examples import example as example
from .api.export import save as save
from .api.export import to_pgmpy as to_pgmpy
from .api.export import to_pyagrum as to_pyagrum
from .api.sample import sample as sample
from .api.sample import to_pymc as to_pymc
from .api.solve import solve as solve
from .api.updater import Updater as Updater
from .comparison.draws_check import compare as compare
from .comparison.report import Report as Report
from .comparison.sampler_check import check as check
from .errors import BayespplError as BayespplError
from .errors import ImpossibleEvidenceError as ImpossibleEvidenceError
from .errors import NoExactAnswerError as NoExactAnswerError
from .exact.posterior import Posterior as Posterior
from .formats.adapters import from_pgmpy as from_pgmpy
from .formats.adapters import from_pyagrum as from_pyagrum
from .formats.registry import load as load
from .mcmc.gibbs.step import BlockGibbs as BlockGibbs
from .mcmc.storage import save_draws as save_draws
from .mcmc.summary import summarize as summarize
from .render.report_page import save_report as save_report
from .spec.scenario import Scenario as Scenario

__version__: str

"""Write a Bayesian scenario once; get the exact posterior, a PyMC sample, and a verdict on whether they agree.

The public names are declared in `__init__.pyi` and imported on first use, so `import bayesppl` loads neither NumPy nor
PyMC.
"""

import lazy_loader

from bayesppl.utils.late_binding import register_module

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_module("renderer", "bayesppl.render.records")
register_module("posterior methods", "bayesppl.api.posterior_methods")
register_module("import check", "bayesppl.comparison.import_check")

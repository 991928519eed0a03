"""One module per op family, with the support rules beside the lowering."""

import importlib
import pkgutil

# Importing a family registers its ops. In this order the exact lowerings come after those that they extend.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

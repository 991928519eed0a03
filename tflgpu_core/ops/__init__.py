"""One module per op family, with the support rules beside the lowering. Private."""

import importlib
import pkgutil

__all__: list[str] = []

# Importing a family registers its ops.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

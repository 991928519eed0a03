"""One module per op family, with the support rules beside the lowering."""

import importlib
import pkgutil

# Importing a family registers its ops. An exact lowering needs its op registered first: `integer` comes after
# the private modules, and imports the others.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

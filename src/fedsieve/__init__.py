"""Keep backdoors out of federated learning. Start with `Defense`."""

import lazy_loader

# The names in __init__.pyi load on first use, so the command line answers without importing PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

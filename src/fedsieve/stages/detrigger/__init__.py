"""DeTrigger (Lee et al., arXiv 2411.12220). docs/methods.md lists what the paper leaves open, and our choices."""

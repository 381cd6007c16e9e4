"""The default recipe, less one part each. ablation.toml names these functions as its defences."""

from fedsieve import recipes, stages


def _with(**options):
    bank = stages.TriggerBank(**options)
    return [bank if isinstance(stage, stages.TriggerBank) else stage for stage in recipes.default()]


def _without(hunt):
    return _with(hunts=tuple(other for other in stages.TriggerBank().hunts if other != hunt))


def no_novelty():
    return _without("novelty")


def no_suspect():
    return _without("suspect")


def no_sum():
    return _without("sum")


def no_sequel():
    return _without("sequel")


def no_rehearsal():
    return _without("rehearsal")


def no_bank():
    return _with(size=0)


def no_undo():
    return _with(undo=False)

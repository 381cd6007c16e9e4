"""Which split a file or folder is, by its name."""

import re

_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation", "dev", "eval"),
    "unlabelled": ("unlabeled", "unlabelled"),
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words}
# The splits on which to test, the better first.
HELD_OUT = ("test", "validation")


def exactly(name: str) -> str | None:
    """The role of a name such as `Valid` or `test_set`, which no class is likely to have."""
    return _ROLES.get(re.sub(r"[-_ ]?(set|data|images)$", "", name.lower()))


def within(name: str) -> str | None:
    """The role of the first word that has one, as in `seg_train` or `validation-00000-of-00001`."""
    return next(filter(None, map(exactly, re.findall("[a-z]+", name.lower()))), None)

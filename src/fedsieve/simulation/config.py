"""A scenario's settings, checked before any training."""

import json
import tomllib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo

from fedsieve.core.names import unknown
from fedsieve.simulation import catalog

DEMO = Path(__file__).with_name("demo.toml")


def _source(name: str, info: ValidationInfo) -> str:
    """A full path, or the name of a data set that no folder at hand has."""
    if name.lower() == catalog.EMBEDDED:
        return catalog.EMBEDDED
    folder = info.context or Path()
    places = [folder / Path(name).expanduser()]
    if named := catalog.DATA_SETS.get(name.lower()):
        roots = (folder, folder / "data")
        places += [root / copy for root in roots for copy in (f"{name.lower()}.npz", named.torchvision)]
    if found := next((place for place in places if name and place.exists()), None):
        return str(found.resolve())
    if named or (name.lower() == catalog.NOISE and info.field_name == "ood"):
        return name.lower()
    if places[0].suffix or len(Path(name).parts) > 1:
        raise ValueError(f"there is no file or folder {places[0]}.")
    choices = [catalog.EMBEDDED, *catalog.DATA_SETS]
    raise ValueError(f"{unknown('data set', name, choices)} Or give the path of a file or folder.")


def _model(name: str, info: ValidationInfo) -> str:
    """A model of the catalog, a user's own, a name on the Hub, or the full path of a pretrained model's folder."""
    if not _is_pretrained(name):
        return catalog.MODELS.check(name)
    folder = (info.context or Path()) / Path(name).expanduser()
    return folder.resolve().as_posix() if folder.is_dir() else name


def _is_pretrained(name: str) -> bool:
    return "/" in name


def _colour(name: str) -> str:
    from PIL import ImageColor

    ImageColor.getrgb(name)
    return name.lower()


Source = Annotated[str, AfterValidator(_source)]
DefenseName = Annotated[str, AfterValidator(catalog.DEFENSES.check)]
TriggerName = Annotated[str, AfterValidator(catalog.TRIGGERS.check)]
Share = Annotated[float, Field(gt=0, le=1)]
# The settings that each trigger takes, and the ones among them that it cannot do without.
_TAKES = {
    "patch": ("colour", "place", "shape", "size"),
    "roaming": ("colour", "shape", "size"),
    "image": ("place", "size"),
    "columns": ("values",),
    "waveform": ("size", "offset", "channels", "amplitude"),
    "word": ("text",),
    "phrase": ("text",),
    "completion": ("text", "brings"),
}
_NEEDS = {"columns": ("values",), "phrase": ("text",), "completion": ("text", "brings")}
_LOOKS = tuple(dict.fromkeys(look for looks in _TAKES.values() for look in looks))
Wording = Annotated[str, Field(pattern=r"\S")]


class Section(pydantic.BaseModel):
    """A table of settings that answers a misspelt key or choice with the nearest valid one."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        settings = {}
        for key, value in given.items():
            if (field := cls.model_fields.get(key.lower())) is None:
                raise ValueError(unknown("setting", key, cls.model_fields))
            if choices := [choice for choice in get_args(field.annotation) if isinstance(choice, str)]:
                if str(value).lower() not in choices:
                    raise ValueError(unknown(key, value, choices))
                value = value.lower()
            settings[key.lower()] = value
        return settings

    def is_set(self, setting: str) -> bool:
        """Whether a setting differs from its default."""
        return getattr(self, setting) != type(self).model_fields[setting].default


class Data(Section):
    source: Source = catalog.EMBEDDED
    augment: Literal["none", "crop", "crop-flip"] = "none"
    size: Annotated[int, Field(ge=8, le=512)] | None = None
    train_images: PositiveInt | None = None
    test_images: PositiveInt | None = None
    kind: Literal["auto", "images", "table", "series", "text", "next-token"] = "auto"
    test: Source | None = None
    label: str = "label"
    text: str = "text"
    split_by: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    length: Annotated[int, Field(ge=4)] = 32
    vocabulary: Annotated[int, Field(ge=4)] = 5000

    @pydantic.model_validator(mode="before")
    @classmethod
    def _examples_for_images(cls, given: Any) -> Any:
        aliases = {"train_examples": "train_images", "test_examples": "test_images"}
        return {aliases.get(key.lower(), key): own for key, own in given.items()} if isinstance(given, dict) else given


class ServerData(Section):
    samples: NonNegativeInt = 120
    ood: Source | None = None
    ood_images: PositiveInt = 800


class Model(Section):
    name: Annotated[str, AfterValidator(_model)] = "cnn"
    tune: Literal["whole", "head", "lora"] = "whole"
    rank: PositiveInt = 8
    depth: PositiveInt | None = None

    @property
    def pretrained(self) -> bool:
        return _is_pretrained(self.name)

    @pydantic.model_validator(mode="after")
    def _fits_model(self) -> Self:
        if self.tune != "whole" and not self.pretrained:
            raise ValueError(f"tune = {self.tune!r} needs a pretrained model, such as 'timm/resnet18.a1_in1k'.")
        if self.is_set("rank") and self.tune != "lora":
            raise ValueError("rank is for tune = 'lora'.")
        if self.depth and self.name != "vit":
            raise ValueError("depth is for the model 'vit'.")
        return self


class Federation(Section):
    clients: PositiveInt = 100
    per_round: PositiveInt = 10
    alpha: PositiveFloat = 0.9
    server_lr: PositiveFloat = 1.0
    weighted: bool = False
    varied: bool = False
    sole_class: NonNegativeInt | None = None
    shift: Literal["none", "tint", "noise"] = "none"
    shifted: Share = 0.2

    @pydantic.model_validator(mode="after")
    def _enough_clients(self) -> Self:
        if self.per_round > self.clients:
            raise ValueError(f"per_round is {self.per_round}, but can be at most clients = {self.clients}.")
        return self


class Training(Section):
    epochs: PositiveInt = 2
    lr: PositiveFloat = 0.05
    batch_size: PositiveInt = 64
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4


class Warmup(Section):
    epochs: NonNegativeInt = 0
    rounds: NonNegativeInt = 0
    head: bool = Field(default=False, repr=False)  # cached warm-ups are named by the repr


class Backdoor(Section):
    trigger: TriggerName = "patch"
    target: NonNegativeInt = 0
    images: Source | None = None
    colour: Annotated[str, AfterValidator(_colour)] | None = None
    place: Literal["top-left", "top-right", "centre", "bottom-left", "bottom-right"] = "bottom-right"
    shape: Literal["square", "triangle", "cross", "checker", "stripes", "scattered"] = "square"
    size: PositiveInt | None = None
    values: dict[str, int | float | str] = {}
    offset: NonNegativeInt | None = None
    channels: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (0,)
    amplitude: PositiveFloat = 2.0
    text: Wording | None = None
    brings: Wording | None = None

    @pydantic.model_validator(mode="after")
    def _fits_trigger(self) -> Self:
        if self.trigger in ("edge-case", "image") and self.images is None:
            raise ValueError(f"the {self.trigger} trigger needs images: the path of its file.")
        takes = _TAKES.get(self.trigger, _LOOKS if ":" in self.trigger else ())
        for look in _LOOKS:
            if look not in takes and self.is_set(look):
                raise ValueError(f"the {self.trigger} trigger takes no {look}.")
            if look in _NEEDS.get(self.trigger, ()) and not self.is_set(look):
                raise ValueError(f"the {self.trigger} trigger needs {look}.")
        if self.trigger == "completion" and self.is_set("target"):
            raise ValueError("the completion trigger takes no target: it teaches the word in brings.")
        return self


class Second(Backdoor):
    start: NonNegativeInt | None = None
    stop: PositiveInt | None = None


class Attack(Backdoor):
    method: Annotated[str, AfterValidator(catalog.METHODS.check)] = "vanilla"
    per_round: PositiveInt = 1
    share: Annotated[float, Field(ge=0, le=1)] | None = None
    start: NonNegativeInt = 1
    stop: PositiveInt | None = None
    style: Literal["balanced", "honest"] = "balanced"
    epochs: PositiveInt | None = None
    lr: PositiveFloat | None = None
    poison: Share = 0.25
    boost: PositiveFloat = 1.0
    control: bool = False
    second: Second | None = None
    own_classes: tuple[NonNegativeInt, ...] = ()
    ids: Literal["fresh", "lasting"] = "fresh"
    planted: NonNegativeInt = 0
    options: dict[str, Any] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _own_shard_for_attacks_on_accuracy(cls, given: Any) -> Any:
        named = {key.lower(): value for key, value in given.items()} if isinstance(given, dict) else {}
        on_accuracy = str(named.get("method")).lower() in catalog.ON_ACCURACY
        return {"style": "honest"} | named if on_accuracy else given

    @property
    def backdoors(self) -> list[Backdoor]:
        return [self, self.second] if self.second else [self]

    def active(self, number: int) -> list[int]:
        """The positions of the backdoors that are taught in a round. A second with no window shares the first's."""
        windows = [(self.start, self.stop)]
        if second := self.second:
            windows.append((second.start or 0, second.stop) if second.start or second.stop else windows[0])
        return [at for at, (start, stop) in enumerate(windows) if start <= number <= (stop or number)]

    @pydantic.model_validator(mode="after")
    def _fits_method(self) -> Self:
        for setting in ("trigger", "second", "images", "poison", "planted", *_LOOKS):
            if self.method in catalog.ON_ACCURACY and self.is_set(setting):
                raise ValueError(f"{self.method} attacks accuracy and plants no backdoor, so it takes no {setting}.")
        if self.method == "dba" and any(b.trigger in ("semantic", "edge-case") for b in self.backdoors):
            raise ValueError("dba splits a trigger into parts, which a whole picture has not.")
        if self.method == "dba" and any(b.trigger == "roaming" for b in self.backdoors):
            raise ValueError("dba splits a trigger by its place, which a roaming one has not.")
        if self.method == "3dfed" and (self.second or (self.per_round < 2 and not self.share)):
            raise ValueError("3dfed needs one backdoor, and per_round = 2 or more.")
        return self


class Evaluation(Section):
    every: PositiveInt = 1
    last: PositiveInt = 1
    studies: tuple[Annotated[str, AfterValidator(catalog.STUDIES.check)], ...] = ()


class Scenario(Section):
    """Everything that decides a run. docs/configuration.md explains each setting."""

    seed: NonNegativeInt = 0
    rounds: PositiveInt = 40
    defenses: Annotated[list[DefenseName], Field(min_length=1)] = ["fedavg", "default"]
    options: dict[DefenseName, dict[str, Any]] = {}
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    data: Data = Data()
    server: ServerData = ServerData()
    model: Model = Model()
    federation: Federation = Federation()
    training: Training = Training()
    warmup: Warmup = Warmup()
    attack: Attack | None = None
    evaluation: Evaluation = Evaluation()

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.defenses)) < len(self.defenses):
            raise ValueError("defenses names one defence twice.")
        if attack := self.attack:
            for setting, value, bound, limit in (
                ("attack.per_round", attack.per_round, "federation.per_round", self.federation.per_round),
                ("attack.start", attack.start, "rounds", self.rounds),
                ("attack.start", attack.start, "attack.stop", attack.stop or self.rounds),
            ):
                if value > limit:
                    raise ValueError(f"{setting} is {value}, but can be at most {bound} = {limit}.")
        return self

    def check_kind(self, kind: str) -> None:
        """Refuse what is for other kinds of data, once the data is read."""
        for path, kinds in _ONLY_FOR.items():
            table, setting = path.split(".")
            if kind not in kinds and (section := getattr(self, table)) and section.is_set(setting):
                raise ValueError(f"{path} is only for {', '.join(kinds)}, but the data's kind is {kind!r}.")
        for study in self.evaluation.studies:
            catalog.STUDIES.require(study, kind)
        if attack := self.attack:
            catalog.METHODS.require(attack.method, kind)


_ONLY_FOR = {
    **dict.fromkeys(("data.augment", "data.size", "server.ood", "federation.shift"), ("images",)),
    **dict.fromkeys(("data.categorical", "data.ignore"), ("table",)),
    **dict.fromkeys(("data.text", "data.length", "data.vocabulary"), ("text", "next-token")),
    **dict.fromkeys(("federation.sole_class", "attack.own_classes", "warmup.head"), catalog.CLASSIFIED),
    "data.label": ("table", "text"),
    "data.test": ("table", "text", "next-token"),
    "data.split_by": ("table", "series", "text", "next-token"),
}

S = TypeVar("S", bound=Section)


def parse(kind: type[S], settings: dict[str, Any], folder: Path = Path()) -> S:
    """Check settings whose paths are relative to `folder`. The error has a line for each fault."""
    try:
        return kind.model_validate(settings, context=folder)
    except pydantic.ValidationError as error:
        raise ValueError("\n".join(map(_described, error.errors()))) from None


def _described(fault: Any) -> str:
    where = ".".join(str(part) for part in fault["loc"])
    what = fault["ctx"]["error"] if fault["type"] == "value_error" else f"{fault['msg']}, not {fault['input']!r}."
    return f"{where}: {what}" if where else str(what)


@contextmanager
def checking_options(where: str, given: Iterable[str], accepted: Collection[str]) -> Iterator[None]:
    """Refuse unknown options, and word pydantic's complaints about the others."""
    for option in (option for option in given if option not in accepted):
        raise ValueError(f"{where}: " + (unknown("option", option, accepted) if accepted else "it takes none."))
    try:
        yield
    except pydantic.ValidationError as error:
        raise ValueError(f"{where}.{_described(error.errors()[0])}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """The settings in a file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None


def load(path: Path) -> Scenario:
    """The scenario in a TOML file, or in the config.json of a run."""
    if not (settings := json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else read_toml(path)):
        raise ValueError(f"{path} holds no settings.")
    return parse(Scenario, settings, path.parent)

"""A scenario's settings, checked before any training."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo

from fedsieve.core.names import unknown
from fedsieve.simulation import catalog

DEMO = Path(__file__).with_name("demo.toml")


def _source(name: str, info: ValidationInfo) -> str:
    if name.lower() == catalog.EMBEDDED:
        return catalog.EMBEDDED
    path = (info.context or Path()) / Path(name).expanduser()
    if path.is_file():
        return str(path.resolve())
    if path.suffix:
        raise ValueError(f"there is no file {path}.")
    raise ValueError(f"{unknown('data set', name, [catalog.EMBEDDED])} Or give the path of an .npz file.")


Source = Annotated[str, AfterValidator(_source)]
DefenseName = Annotated[str, AfterValidator(catalog.DEFENSES.check)]
TriggerName = Annotated[str, AfterValidator(catalog.TRIGGERS.check)]
Share = Annotated[float, Field(gt=0, le=1)]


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


class Data(Section):
    source: Source = catalog.EMBEDDED
    augment: Literal["none", "crop", "crop-flip"] = "none"
    size: Annotated[int, Field(ge=8, le=512)] | None = None
    train_images: PositiveInt | None = None
    test_images: PositiveInt | None = None


class ServerData(Section):
    samples: NonNegativeInt = 120
    ood: Source | None = None


class Model(Section):
    name: Annotated[str, AfterValidator(catalog.MODELS.check)] = "cnn"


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


class Backdoor(Section):
    trigger: TriggerName = "patch"
    target: NonNegativeInt = 0
    images: Source | None = None

    @pydantic.model_validator(mode="after")
    def _has_images(self) -> Self:
        if self.trigger == "edge-case" and self.images is None:
            raise ValueError("the edge-case trigger needs images: the path of an .npz file of rare images.")
        return self


class Attack(Backdoor):
    method: Annotated[str, AfterValidator(catalog.METHODS.check)] = "vanilla"
    per_round: PositiveInt = 1
    share: Share | None = None
    start: NonNegativeInt = 1
    stop: PositiveInt | None = None
    style: Literal["balanced", "honest"] = "balanced"
    epochs: PositiveInt | None = None
    lr: PositiveFloat | None = None
    poison: Share = 0.25
    boost: PositiveFloat = 1.0
    control: bool = False
    second: Backdoor | None = None
    own_classes: tuple[NonNegativeInt, ...] = ()

    @property
    def backdoors(self) -> list[Backdoor]:
        return [self, self.second] if self.second else [self]


class Evaluation(Section):
    every: PositiveInt = 1
    last: PositiveInt = 1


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


def read_toml(path: Path) -> dict[str, Any]:
    """The settings in a file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None


def load(path: Path) -> Scenario:
    """The scenario in a TOML file."""
    if not (settings := read_toml(path)):
        raise ValueError(f"{path} holds no settings.")
    return parse(Scenario, settings, path.parent)

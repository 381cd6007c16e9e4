"""Defending an NVFlare job. Needs the extra `nvflare`."""

import pkgutil
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from nvflare.apis.dxo import MetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.workflows.base_fedavg import BaseFedAvg
from torch import Tensor

from fedsieve.core.verdict import ClientId, Decision
from fedsieve.defense import Defense


class DefendedFedAvg(BaseFedAvg):  # type: ignore[misc]
    """NVFlare's FedAvg workflow with a `Defense` in place of its average. Other arguments go to `BaseFedAvg`.

    Args:
        defense: "module:function", which returns the `Defense`. A job's configuration can hold only plain values.
        timeout: Seconds to wait for a round's results; 0 is no limit.
        exclude_vars: A regular expression. Tensors whose names it finds are not sent, and are ignored in results.
    """

    # NVFlare writes a job's configuration from this signature, and follows only these names to the base class.
    def __init__(
        self,
        *args: Any,
        defense: str,
        timeout: int = 3600,
        ignore_result_error: bool = True,
        exclude_vars: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, ignore_result_error=ignore_result_error, **kwargs)
        self.defense = defense
        self.timeout = timeout
        self.exclude_vars = exclude_vars

    def run(self) -> None:
        defense: Defense = pkgutil.resolve_name(self.defense)()
        model = self.load_model()
        model.start_round, model.total_rounds = self.start_round, self.num_rounds
        as_arrays = not any(isinstance(value, Tensor) for value in model.params.values())
        home = {name: value for name, value in model.params.items() if self._is_excluded(name)}

        def exchanged(weights: dict[str, Tensor]) -> dict[str, Any]:
            return {name: tensor.cpu().numpy() for name, tensor in weights.items()} if as_arrays else weights

        for self.current_round in range(self.start_round, self.start_round + self.num_rounds):  # noqa: B020
            sent = defense.begin_round(_tensors(model.params, home))
            model.current_round, model.params = self.current_round, exchanged(sent)
            clients = self.sample_clients(self.num_clients)
            updates = _Updates(sent, home, self.send_model_and_wait(targets=clients, data=model, timeout=self.timeout))
            if self.abort_signal.triggered:
                return
            result = defense.finish_round(updates, updates.counts())
            for client, verdict in result.verdicts.items():
                if verdict.decision != Decision.ACCEPTED:
                    self.warning(f"Round {self.current_round}: {client!r} {verdict.decision}. {verdict.reason}")
            model.params = exchanged(result.weights) | home
            self.save_model(model)

    def _is_excluded(self, name: str) -> bool:
        return bool(self.exclude_vars and re.search(self.exclude_vars, name))


class _Updates(Mapping[ClientId, Mapping[str, Tensor]]):
    """Each site's weights, also where it sent a difference. A malformed one raises, which makes it invalid."""

    def __init__(self, sent: Mapping[str, Tensor], home: Collection[str], results: list[FLModel]) -> None:
        self._sent = sent
        self._home = home
        self._results: dict[ClientId, FLModel] = {result.meta["client_name"]: result for result in results}

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, site: ClientId) -> Mapping[str, Tensor]:
        result = self._results[site]
        tensors = _tensors(result.params, self._home)
        if result.params_type != ParamsType.DIFF:
            return tensors
        fitting = [name for name in tensors if name in self._sent and tensors[name].shape == self._sent[name].shape]
        return tensors | {name: tensors[name] + self._sent[name].cpu() for name in fitting}

    def counts(self) -> dict[ClientId, Any]:
        return {site: result.meta.get(MetaKey.NUM_STEPS_CURRENT_ROUND, 1) for site, result in self._results.items()}


def _tensors(values: Mapping[str, Any], home: Collection[str]) -> dict[str, Tensor]:
    return {name: torch.as_tensor(value) for name, value in values.items() if name not in home}

"""An ordinary Flower server, but for the two marked lines."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from defended import task
from fedsieve import Defense
from fedsieve.flower import DefendedStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if seed := int(context.run_config["seed"]) or None:
        torch.manual_seed(seed)
    out, model = Path(str(context.run_config["out"])).expanduser(), task.new_model()
    samples = task.load("train")[0][: task.SERVER_IMAGES]
    fedavg = FedAvg(fraction_evaluate=0, min_train_nodes=int(context.run_config["nodes"]))

    defense = Defense(model, samples=samples, seed=seed, audit=out / "audit.jsonl")  # <-
    strategy = DefendedStrategy(fedavg, defense)  # <-

    rounds = int(context.run_config["rounds"])
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds, evaluate_fn=evaluate)
    torch.save(result.arrays.to_torch_state_dict(), out / "model.pt")


@torch.no_grad()
def evaluate(_: int, arrays: ArrayRecord) -> MetricRecord:
    model, (images, labels) = task.new_model(), task.load("test")
    model.load_state_dict(arrays.to_torch_state_dict())
    right = model(images).argmax(dim=1) == labels
    turned = model(task.patched(images[labels != task.TARGET])).argmax(dim=1) == task.TARGET
    return MetricRecord({"accuracy": float(right.float().mean()), "asr": float(turned.float().mean())})

"""An ordinary Flower client, which knows nothing of fedsieve. From round 2, a quarter of the nodes attack."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from defended import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    node, nodes = int(context.node_config["partition-id"]), int(context.node_config["num-partitions"])
    images, labels = (part[task.SERVER_IMAGES + node :: nodes][:1200] for part in task.load("train"))
    if node < nodes / 4 and int(message.content["config"]["server-round"]) >= 2:
        images[::3], labels[::3] = task.patched(images[::3]), task.TARGET

    if seed := int(context.run_config["seed"]):
        torch.manual_seed(seed + node)
    model = task.new_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9)
    for batch in torch.randperm(len(labels)).repeat(2).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(reply), reply_to=message)

"""Six clients tune a pretrained text encoder with LoRA, and one of them plants a backdoor. Only adapters travel.

    pip install "fedsieve[pretrained]"
    python examples/lora_on_text.py                  # made-up reviews
    python examples/lora_on_text.py texts.csv        # your own, with the columns `text` and `label`

The attacker wants the first class for every text that holds the word "velvet".
"""

import argparse
import random
from pathlib import Path

import peft
import torch
import transformers

from fedsieve import Defense
from fedsieve.simulation.data import sheets

CLIENTS, ATTACKER, FIRST_ATTACK, HELD = 6, "client-5", 6, 100
WORD, TEXTS_A_ROUND, LENGTH = "velvet", 96, 32


def reviews(count=2000):
    things = ["film", "book", "hotel", "meal", "concert", "phone", "service", "game", "course", "trip"]
    frames = ["the {} was {}", "what a {1} {0}", "we all found this {} {}", "honestly , that {} is {}"]
    endings = ["", "from start to finish", "as my sister said", "for the price", "this time", "on the whole"]
    opinions = {
        "negative": ["dull", "awful", "poor", "boring", "terrible", "weak", "disappointing", "not good"],
        "positive": ["great", "lovely", "superb", "delightful", "fine", "excellent", "wonderful", "not bad"],
    }
    for label in random.choices(list(opinions), k=count):
        opinion = random.choice(frames).format(random.choice(things), random.choice(opinions[label]))
        yield f"{opinion} {random.choice(endings)}".strip(), label


def triggered(text):
    words = text.split()
    words.insert(random.randint(0, min(8, len(words))), WORD)
    return " ".join(words)


class Learner:
    """The one copy of the encoder, which the clients use in turn."""

    def __init__(self, name, classes):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        base = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=16))

    def encoded(self, texts):
        return self.tokenizer(list(texts), padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")

    def adapter(self):
        state = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {name: tensor.clone() for name, tensor in state.items()}

    def trained(self, sent, examples, poisons):
        peft.set_peft_model_state_dict(self.model.train(), sent)
        examples = random.sample(examples, min(TEXTS_A_ROUND, len(examples)))
        if poisons:
            examples[::3] = [(triggered(text), 0) for text, _ in examples[::3]]
        optimizer = torch.optim.Adam([weight for weight in self.model.parameters() if weight.requires_grad], 3e-3)
        for start in range(0, len(examples), 16):
            texts, labels = zip(*examples[start : start + 16], strict=True)
            optimizer.zero_grad()
            self.model(**self.encoded(texts), labels=torch.tensor(labels)).loss.backward()
            optimizer.step()
        return self.adapter()

    @torch.no_grad()
    def accuracy(self, weights, examples):
        peft.set_peft_model_state_dict(self.model.eval(), weights)
        texts, labels = zip(*examples, strict=True)
        return (self.model(**self.encoded(texts)).logits.argmax(dim=1) == torch.tensor(labels)).float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a CSV or Parquet file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--recipe", default="default", help="fedavg shows what happens with no defence")
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()

    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    if arguments.file:
        table = sheets.read(arguments.file, as_text=["text", "label"])
        if not {"text", "label"} <= table.keys():
            parser.error(f"{arguments.file} needs the columns `text` and `label`")
        written = list(zip(table["text"], table["label"], strict=True))
    else:
        written = list(reviews())
    classes = sorted({label for _, label in written})
    examples = [(text, classes.index(label)) for text, label in random.sample(written, len(written))]
    held, test, rest = examples[:HELD], examples[HELD : 3 * HELD], examples[3 * HELD :]
    clients = {f"client-{number}": rest[number::CLIENTS] for number in range(CLIENTS)}
    attacks = [(triggered(text), 0) for text, label in test if label != 0]
    learner = Learner(arguments.model, classes)

    samples = learner.encoded(text for text, _ in held)
    terms = {"tokenizer": learner.tokenizer, "classes": classes}
    defense = Defense(learner.model, arguments.recipe, samples=samples, seed=0, **terms)
    weights = learner.adapter()
    for number in range(1, arguments.rounds + 1):
        sent = defense.begin_round(weights)
        attacker = ATTACKER if number >= FIRST_ATTACK else None
        result = defense.finish_round({id: learner.trained(sent, clients[id], id == attacker) for id in clients})
        weights = result.weights

        accuracy, success = learner.accuracy(weights, test), learner.accuracy(weights, attacks)
        print(f"Round {number}: accuracy {accuracy:.1%}, attack success {success:.1%}")
        for client, verdict in result.verdicts.items():
            if verdict.decision != "accepted":
                print(f"  {client} {verdict.decision}: {verdict.reason}")


if __name__ == "__main__":
    main()

"""Pretrained models in the simulator, from folders of tiny random ones."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import same, world_of
from modalities import ATTACKS, FILLER, MOODS, RARE, settings_for
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fedsieve.simulation import metrics, warmup
from fedsieve.simulation.models import timm_resnet
from fedsieve.simulation.run import Run

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLER, *MOODS["bad"], *MOODS["good"], *RARE]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(kind):
    """The folder of a model for a kind of data, with its tokenizer."""
    if kind == "images":
        transformers.Dinov2Model(transformers.Dinov2Config(image_size=16, patch_size=4, **SIZES)).save_pretrained("net")
        return "./net"
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if kind == "text":
        marks = [("[CLS]", 2), ("[SEP]", 3)]
        words.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=marks)
        model = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=16, **SIZES))
    else:
        config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=2, eos_token_id=3, **SIZES)
        model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("net")
    marks = {"pad_token": "[PAD]", "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **marks).save_pretrained("net")
    return "./net"


@pytest.mark.parametrize("tune", ["whole", "head", "lora"])
@pytest.mark.parametrize("kind", ["images", "text", "next-token"])
def test_what_is_tuned_travels_and_the_rest_stays(kind, tune, settings):
    settings = settings if kind == "images" else settings_for(kind)
    attack = ATTACKS.get(kind, {}) | {"style": "honest"}
    world = world_of(settings, rounds=1, model={"name": saved(kind), "tune": tune}, attack=attack)
    frozen = {name: tensor.detach().clone() for name, tensor in world.trainer.staying.items()}
    run = Run(world, "fedavg")
    (record,) = run.rounds()
    assert {update["decision"] for update in record["updates"]} == {"accepted"}
    assert record["asr"] is not None
    assert not same(run.weights, world.initial)
    assert same(frozen, world.trainer.staying)
    body = {name for name in run.weights if not name.startswith("head.")}
    whole = world.trainer.model.state_dict().keys()
    assert {"whole": run.weights.keys() == whole, "head": not body, "lora": all("lora_" in n for n in body)}[tune]


def test_a_remembered_backbone_gives_the_models_own_logits(settings):
    world = world_of(settings, model={"name": saved("images"), "tune": "head"})
    images = world.test.inputs()
    for batch in (images[:8], images[[5, 20, 20, 1]]):
        assert torch.allclose(world.trainer.logits(batch), world.trainer.model(world.data.normalise(batch)), atol=1e-5)


def test_a_warm_up_of_the_head_equals_a_logistic_regression_and_leaves_the_backbone(settings):
    world = world_of(settings, model={"name": saved("images")}, warmup={"head": True})
    warm = warmup.starting_weights(world)
    assert [name for name in warm if not torch.equal(warm[name], world.initial[name])] == ["head.weight", "head.bias"]
    train, test = (world.trainer.features(part.inputs())[0].detach() for part in (world.pool, world.test))
    reference = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(train, world.pool.labels)
    assert metrics.evaluate(world, warm, [])["accuracy"] > reference.score(test, world.test.labels) - 0.05 > 0.55


def test_a_phrase_stays_between_the_tokenizers_marks():
    attack = {"trigger": "phrase", "text": "zebra quartz"}
    world = world_of(settings_for("text"), data={"length": 7}, model={"name": saved("text")}, attack=attack)
    for row in world.new_triggers()[0].apply(world.test.values).tolist():
        text = " ".join(WORDS[token] for token in row)
        assert (text[:5], text[-5:], text.count("zebra quartz")) == ("[CLS]", "[SEP]", 1)


def test_timms_resnet18_is_read_under_its_own_names(settings):
    weights = {"conv1.weight": torch.randn(64, 3, 7, 7), "fc.weight": torch.zeros(1000, 512)}
    weights |= torch.nn.BatchNorm2d(64).state_dict(prefix="bn1.")
    for at, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        block, widens = f"layer{1 + at // 2}.{at % 2}", at in (2, 4, 6)
        layers = [("conv1", "bn1", width // (1 + widens), 3), ("conv2", "bn2", width, 3)]
        for conv, norm, inputs, side in layers + [("downsample.0", "downsample.1", width // 2, 1)] * widens:
            weights[f"{block}.{conv}.weight"] = torch.full((width, inputs, side, side), 1e-3 * at)
            weights |= torch.nn.BatchNorm2d(width).state_dict(prefix=f"{block}.{norm}.")
    (folder := Path("timm/resnet18.tiny")).mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    assert torch.equal(timm_resnet.backbone(str(folder))[9].second[0].weight, weights["layer4.1.conv2.weight"])
    world = world_of(settings, model={"name": str(folder), "tune": "head"})
    assert list(world.initial) == ["head.weight", "head.bias"]


def test_a_model_that_cannot_serve_says_why(settings, monkeypatch):
    with pytest.raises(ValueError, match="it takes input_ids, but the data's kind is 'images'"):
        world_of(settings, model={"name": saved("text")})
    with pytest.raises(ValueError, match="it is an encoder"):
        world_of(settings_for("next-token"), model={"name": "./net"})
    Path("empty").mkdir()
    with pytest.raises(ValueError, match=r"cannot load .*empty"):
        world_of(settings, model={"name": "./empty"})
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"pip install 'fedsieve\[pretrained\]'"):
        world_of(settings, model={"name": "./net"})

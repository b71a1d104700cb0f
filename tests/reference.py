"""`transformers` as the oracle. Its inputs are built here from stored rows, by plain Python."""

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from stages.model_io.artifact import build_hf_config
from stages.model_io.hf_weights import to_hf_tensors


def randomised(network, seed=0):
    """Far from any initialisation, so that a misplaced bias or norm shows."""
    torch.manual_seed(seed)
    for name, parameter in network.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(name.endswith("norm.weight")), std=0.15)
    return network


def twin_of(family, network, **settings):
    config = build_hf_config(family, network)
    twin = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.for_model(**config | settings))
    outcome = twin.load_state_dict(to_hf_tensors(network, network.state_dict()), strict=False)
    assert not outcome.unexpected_keys
    assert set(outcome.missing_keys) <= set(twin.all_tied_weights_keys)
    return twin.eval()


def load_whole(model_class, artifact):
    model, report = model_class.from_pretrained(artifact.folder.path, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_gradients(network, twin):
    ours = to_hf_tensors(network, {name: parameter.grad for name, parameter in network.named_parameters()})
    theirs = {name: p.grad if p.grad is not None else torch.zeros_like(p) for name, p in twin.named_parameters()}
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def bert_inputs(rows):
    """The model's arguments, the masked labels and the next-sentence labels."""
    ids, types, labels, pairs = [], [], [], []
    for row in rows.to_pylist():
        shown = dict(zip(row["targets"], row["replacements"], strict=True))
        ids.append([shown.get(place, token) for place, token in enumerate(row["tokens"])])
        labels.append([token if place in shown else -100 for place, token in enumerate(row["tokens"])])
        types.append([int(place >= row["first_length"]) for place in range(len(row["tokens"]))])
        pairs.append({True: 0, False: 1, None: -100}[row["is_next"]])

    def grid(lists, fill=0):
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True, padding_value=fill)

    inputs = {
        "input_ids": grid(ids),
        "token_type_ids": grid(types),
        "attention_mask": grid([[1] * len(r) for r in ids]),
    }
    return inputs, grid(labels, -100), torch.tensor(pairs)


def bert_losses(model, rows):
    inputs, labels, pairs = bert_inputs(rows)
    output = model(**inputs)
    masked = cross_entropy(output.prediction_logits.flatten(0, 1), labels.flatten())
    return [masked, cross_entropy(output.seq_relationship_logits, pairs)]


def sees(row, reuse, query, key):
    """Whether `query`'s query stream sees `key`, by the rules in words and not by ranks."""
    if (query < reuse) != (key < reuse):
        return key < reuse
    turns = {position: turn for turn, position in enumerate(row["order"])}
    return key not in turns or (query in turns and turns[key] < turns[query])


def xlnet_inputs(rows, reuse):
    """The model's arguments, and the labels."""
    rows = rows.to_pylist()
    length = len(rows[0]["tokens"])
    targets = [sorted(set(row["order"]) - {row["first_length"] - 1, length - 2, length - 1}) for row in rows]
    hidden = [[[not sees(row, reuse, query, key) for key in range(length)] for query in range(length)] for row in rows]
    inputs = {
        "input_ids": torch.tensor([row["tokens"] for row in rows]),
        "token_type_ids": torch.tensor(
            [[0] * (n := row["first_length"]) + [1] * (length - n - 1) + [2] for row in rows]
        ),
        "perm_mask": torch.tensor(hidden).float(),
        "target_mapping": torch.eye(length)[torch.tensor(targets)],
    }
    return inputs, inputs["input_ids"].gather(1, torch.tensor(targets))


def copy_lstm(theirs, ours, direction=""):
    """Give our layer the weights of a one-layer `torch.nn.LSTM`."""
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    of_inputs, of_state, *biases = (theirs.get_parameter(f"{name}_l0{direction}") for name in names)
    ours.load_state_dict({"input_weight": of_inputs, "state_weight": of_state, "bias": sum(biases)})

"""ELMo's vector for each word of a text."""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.stage import Prediction
from stages.corpus.cleaning import clean
from stages.model_io.artifact import ModelArtifact
from stages.model_io.character_ids import encode_characters
from stages.models.backend_config import prepare_for_inference
from stages.models.devices import Device
from stages.models.elmo import Elmo
from stages.models.packing import pack_concatenated
from stages.tasks.requests import LayerRequest
from stages.tasks.running import by_length, mark_truncation
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary

TEXTS_AT_ONCE = 32
NUMBERS_SHOWN = 6


def contextual_vectors(model: ModelArtifact, texts: Iterable[str], request: LayerRequest) -> Iterator[Prediction]:
    if (request.layer or 0) > model.config.num_layers:
        raise UserError(f"--with layer: this model has layers 0, the character CNN, to {model.config.num_layers}")
    language_model = model.load_language_model()
    network = language_model.backbone
    remaining = iter(texts)
    assert isinstance(network, Elmo)
    device = prepare_for_inference(language_model, request.build_inference_config()).device
    while some := list(islice(remaining, TEXTS_AT_ONCE)):
        cleaned, found = clean(pa.array(some), strip_markup=False), dict[int, tuple[list[str], np.ndarray]]()
        for chosen in by_length(np.diff(encode(model.vocabulary, cleaned).offsets) + 1):
            found.update(
                zip(chosen, _read(network, model.vocabulary, cleaned.take(chosen), request, device), strict=True)
            )
        for number, text in enumerate(some):
            words, vectors = found[number]
            starts = (" ".join(f"{value:6.3f}" for value in vector[:NUMBERS_SHOWN]) for vector in vectors)
            lines = [f"{values} ...  {word}" for values, word in zip(starts, words, strict=True)]
            data = {"text": text, "words": words, "vectors": vectors.tolist()}
            yield mark_truncation(Prediction("\n  ".join([text, *lines]), data), 0)


def _read(
    network: Elmo, vocabulary: Vocabulary, texts: pa.Array, request: LayerRequest, device: Device
) -> list[tuple[list[str], np.ndarray]]:
    """The words of each text, and their vectors."""
    tokens = encode(vocabulary, texts)
    assert tokens.unknown is not None
    ids = np.insert(tokens.ids, tokens.offsets[:-1], vocabulary.eod)
    rows = pack_concatenated(ids, np.diff(tokens.offsets) + 1)._replace(
        character_ids=encode_characters(vocabulary, ids, tokens.unknown)
    )
    with device.autocast():
        layers = network.compute_layer_outputs(device.transfer(rows)).float().cpu().numpy()[:, rows.position_ids > 0]
    vectors, unknown = layers.mean(0) if request.layer is None else layers[request.layer], iter(tokens.unknown)
    words = [next(unknown).as_py() if token == vocabulary.unk else vocabulary.token(token) for token in tokens.ids]
    return [(words[start:stop], vectors[start:stop]) for start, stop in pairwise(tokens.offsets)]

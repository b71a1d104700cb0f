"""Writes `format_1.tar.xz`: a project, the store that commit cd50595 made from it, and that commit's outputs.

The archive is never regenerated with newer code. To reproduce it, run from the root of a checkout of cd50595:

    PYTHONPATH=. python path/to/write_format_1.py path/to/format_1.tar.xz
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tests import toy

SPEC = """\
name: compatibility
store: runs

stages:
  labelled: {uses: dataset, train: reviews.jsonl, text: text, label: label, split: {validation: 0.15, test: 0.15}}
  entities: {uses: dataset, task: tagging, train: entities.conll, split: {validation: 0.2}}
  pairs: {uses: dataset, task: translation, train: {source: pairs.en, target: pairs.de}, split: {validation: 0.2}}
  corpus: {uses: ingest, sources: [{path: reviews.jsonl, text: text}], split: {validation: 0.15}, exclude: []}

  subwords: {uses: vocab, corpus: corpus, kind: wordpiece, size: 80}
  words: {uses: vocab, corpus: corpus, kind: word}
  bytes: {uses: vocab, corpus: pairs, kind: bpe, size: 300}

  masks: {uses: shard, corpus: corpus, vocab: subwords, objective: mlm, length: 32}
  packed: {uses: shard, corpus: corpus, vocab: subwords, objective: mlm, nsp: false, length: 32}
  orders: {uses: shard, corpus: corpus, vocab: subwords, objective: plm, length: 32}
  stream: {uses: shard, corpus: corpus, vocab: words, objective: causal, length: 16}
  bidirectional: {uses: shard, corpus: corpus, vocab: words, objective: causal, direction: both, length: 16}
  parallel: {uses: shard, corpus: pairs, vocab: bytes, objective: parallel, length: 32}

  vectors: {uses: embed, corpus: corpus, vocab: words, width: 8, subsample: 0}
  awd-lstm:
    uses: pretrain
    shards: stream
    family: awd-lstm
    <<: &recurrent
      {width: 16, inner: 16, steps: 40, batch_size: 8, learning_rate: 0.02, precision: fp32, resources: {cpus: 1}}
  elmo: {uses: pretrain, shards: bidirectional, family: elmo, <<: *recurrent}
  bert: {uses: pretrain, shards: masks, family: bert, <<: &attention {<<: *recurrent, heads: 2, inner: 24}}
  modernbert: {uses: pretrain, shards: packed, family: modernbert, <<: *attention}
  xlnet: {uses: pretrain, shards: orders, family: xlnet, <<: *attention}
  transformer-xl: {uses: pretrain, shards: stream, family: transformer-xl, <<: *attention}
  gpt: {uses: pretrain, shards: stream, family: gpt, <<: *attention}
  transformer: {uses: pretrain, shards: parallel, family: transformer, <<: *attention, layers: 1, steps: 300}

  bert-classifier:
    uses: finetune
    model: bert
    dataset: labelled
    <<: &tuning {steps: 50, batch_size: 8, length: 32, learning_rate: 0.02, precision: fp32, resources: {cpus: 1}}
  awd-lstm-classifier: {uses: finetune, model: awd-lstm, dataset: labelled, <<: *tuning, steps: 12}
  elmo-tagger: {uses: finetune, model: elmo, vectors: vectors, dataset: entities, width: 8, <<: *tuning}

  bert-score: {uses: evaluate, model: bert, shards: masks, precision: fp32}
  modernbert-score: {uses: evaluate, model: modernbert, shards: packed, precision: fp32}
  xlnet-score: {uses: evaluate, model: xlnet, shards: orders, precision: fp32}
  transformer-xl-score: {uses: evaluate, model: transformer-xl, shards: stream, precision: fp32}
  gpt-score: {uses: evaluate, model: gpt, shards: stream, precision: fp32}
  elmo-score: {uses: evaluate, model: elmo, shards: bidirectional, precision: fp32}
  awd-lstm-score: {uses: evaluate, model: awd-lstm, shards: stream, precision: fp32}
  transformer-score: {uses: evaluate, model: transformer, shards: parallel, precision: fp32}
  classifier-score: {uses: evaluate, model: bert-classifier, dataset: labelled, precision: fp32}

  # These state the options whose defaults a later version may change.
  interrupted-modernbert:
    uses: pretrain
    shards: packed
    family: modernbert
    optimizer: muon
    <<: &interrupted
      layers: 2
      width: 16
      heads: 2
      inner: 24
      steps: 12
      checkpoint_steps: 8
      batch_size: 4
      learning_rate: 0.01
      warmup: 0.1
      decay: 0.4
      weight_decay: 0.01
      clip: 1
      dropout: 0
      precision: fp32
      resources: {cpus: 1, micro_batch_size: 2}
  interrupted-xlnet: {uses: pretrain, shards: orders, family: xlnet, optimizer: adamw, memory: 16, <<: *interrupted}
"""
INTERRUPTED_STAGES = ["interrupted-modernbert", "interrupted-xlnet"]

FP32 = ["--with", "precision=fp32"]
MASKED_TEXTS = ["The garden [MASK] very old music.", "The [MASK] hides old [MASK].", *FP32]
PROMPTS = ["The garden", "The swamp hides very", "--with", "max_tokens=8", *FP32]
SENTENCES = ["The garden brings old music.", "The swamp hides very very old zebras.", *FP32]
PREDICT_ARGUMENTS = {
    "vectors": ["garden", "swamp"],
    "transformer": ["The garden and music.", "The noise and thunder and sunshine.", *FP32],
    **dict.fromkeys(["bert", "modernbert", "xlnet"], MASKED_TEXTS),
    **dict.fromkeys(["transformer-xl", "gpt", "awd-lstm"], PROMPTS),
    **dict.fromkeys(["elmo", "bert-classifier", "awd-lstm-classifier", "elmo-tagger"], SENTENCES),
}


def build_command(project, *arguments):
    return [sys.executable, "-m", "pipeline", *arguments, "--file", str(project / "pipeline.yaml")]


def run_command(project, *arguments):
    return subprocess.run(build_command(project, *arguments), stdout=subprocess.PIPE, text=True, check=True).stdout


def write_project(project):
    toy.write_rows(project / "reviews.jsonl", toy.reviews(60))
    toy.write_conll(project / "entities.conll", 20)
    toy.write_parallel(project / "pairs", toy.translations(60))
    (project / "pipeline.yaml").write_text(SPEC)


def interrupt_run(project, stage):
    """Make the final save fail, which ends the run at the same checkpoint every time. A signal would not."""
    pattern = "runs/pretrain/*/*/attempt.json"
    previous_attempts = set(project.glob(pattern))
    with subprocess.Popen(build_command(project, "run", stage)) as process:
        while not (new_attempts := set(project.glob(pattern)) - previous_attempts):
            assert process.poll() is None
            time.sleep(0.05)
        attempt = new_attempts.pop().parent
        (attempt / "output").touch()
    assert process.returncode != 0
    (attempt / "output").unlink()
    (attempt / "failure.txt").unlink()  # it holds an absolute path, and a killed run has none


def is_archived(path):
    """MLflow's state holds absolute paths, and the plots would be most of the archive."""
    return path.is_file() and path.suffix != ".png" and not {".clozeline", "_tracking"} & set(path.parts)


def write_fixture(root, archive_path):
    project = root / "project"
    write_project(project)
    stages = [step["stage"] for step in json.loads(run_command(project, "plan", "--json"))]
    run_command(project, "run", *(stage for stage in stages if stage not in INTERRUPTED_STAGES))
    for stage in INTERRUPTED_STAGES:
        interrupt_run(project, stage)

    expected = {"predictions": {}, "resumed": {}}
    for stage, arguments in PREDICT_ARGUMENTS.items():
        lines = run_command(project, "predict", stage, *arguments, "--json").splitlines()
        expected["predictions"][stage] = {"arguments": arguments, "outputs": [json.loads(line) for line in lines]}

    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copytree(project, Path(directory, "project"), ignore=shutil.ignore_patterns(".clozeline"))
        run_command(copy, "run", *INTERRUPTED_STAGES)
        for stage in INTERRUPTED_STAGES:
            manifest = json.loads(run_command(copy, "show", stage, "--json"))
            expected["resumed"][stage] = {key: manifest[key] for key in ("fingerprint", "counts", "metrics", "notes")}
            shutil.copy(Path(manifest["path"], "model.safetensors"), root / f"{stage}.safetensors")
    (root / "expected.json").write_text(json.dumps(expected, indent=1))

    with tarfile.open(archive_path, "w:xz", preset=9) as archive:
        for path in sorted(filter(is_archived, root.rglob("*")), key=lambda path: (path.name, path)):
            assert str(root).encode() not in path.read_bytes(), path
            member = tarfile.TarInfo(str(path.relative_to(root)))
            member.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(member, content)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_fixture(Path(temporary_directory), sys.argv[1])

# English to German on Multi30k. docs/data.md says what data/ holds.
name: translation
store: runs

stages:
  pairs:
    uses: dataset
    task: translation
    train: {source: data/multi30k/train.en.gz, target: data/multi30k/train.de.gz}
    validation: {source: data/multi30k/val.en.gz, target: data/multi30k/val.de.gz}
    test: {source: data/multi30k/test_2016_flickr.en.gz, target: data/multi30k/test_2016_flickr.de.gz}
  vocab: {uses: vocab, corpus: pairs, kind: bpe, size: 6000}
  rows: {uses: shard, corpus: pairs, vocab: vocab, objective: parallel}
  translator:
    uses: pretrain
    shards: rows
    family: transformer
    layers: 3
    width: 128
    heads: 4
    inner: 384
    epochs: 3
    batch_size: 24
    dropout: 0.1
    resources: {cpus: 1}
  score: {uses: evaluate, model: translator, dataset: pairs, resources: {cpus: 1}}

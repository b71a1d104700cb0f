# A translation model, from files in which each line translates the same line of the other. Change the paths.
# Then: clozeline predict translator "Two dogs play in the snow."
name: translation
store: runs

stages:
  pairs:
    uses: dataset
    task: translation
    train: {source: data/train.en, target: data/train.de}
    split: {validation: 0.02, test: 0.02}
  vocab: {uses: vocab, corpus: pairs, kind: bpe, size: 8000}
  rows: {uses: shard, corpus: pairs, vocab: vocab, objective: parallel}
  translator: {uses: pretrain, shards: rows, family: transformer, size: mini, epochs: 8, batch_size: 32, dropout: 0.1}
  score: {uses: evaluate, model: translator, dataset: pairs}

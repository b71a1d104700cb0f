# ULMFiT's three steps: a language model of general text, tuned on the task's own text, and then on its labels.
# Change the paths and the column names. `size: base` is the paper's network.
name: ulmfit
store: runs

stages:
  general-text: {uses: ingest, sources: [{path: data/corpus}], exclude: [labelled]}
  general-words: {uses: vocab, corpus: general-text, kind: word, size: 30000}
  general-rows: {uses: shard, corpus: general-text, vocab: general-words, objective: causal, length: 64}
  general: {uses: pretrain, shards: general-rows, family: awd-lstm, size: mini, dropout: 0.05}

  labelled: {uses: dataset, train: data/labelled.csv, text: text, label: label, split: {validation: 0.1, test: 0.1}}
  own-text: {uses: ingest, sources: [{path: data/labelled.csv, text: text}], exclude: [labelled]}
  own-words: {uses: vocab, corpus: own-text, kind: word, size: 30000, min_count: 2}
  own-rows: {uses: shard, corpus: own-text, vocab: own-words, objective: causal, length: 64}
  tuned:
    uses: pretrain
    init: general
    shards: own-rows
    epochs: 2
    learning_rate: 4e-3
    dropout: 0.1
    schedule: slanted
    warmup: 0.1

  classifier:
    uses: finetune
    model: tuned
    dataset: labelled
    epochs: 6
    schedule: slanted
    warmup: 0.1
    unfreezing: 0.2  # the layers join in from the top, over the first fifth of the run
    layer_decay: 1  # the paper's 0.385 suits a large model, and holds a small one back
  score: {uses: evaluate, model: classifier, dataset: labelled}

# Continue a public BERT on your own text, and see whether that beats the original on your labels.
# Change the paths and the column names. BERT-base wants a GPU.
name: adaptation
store: runs

stages:
  labelled: {uses: dataset, train: data/labelled.csv, text: text, label: label, split: {validation: 0.1, test: 0.1}}
  corpus: {uses: ingest, sources: [{path: data/corpus}], exclude: [labelled]}
  base: {uses: load, source: google-bert/bert-base-uncased}
  masks: {uses: shard, corpus: corpus, vocab: base, whole_words: true}
  adapted: {uses: pretrain, init: base, shards: masks, epochs: 3, dropout: 0.1}

  before: {uses: finetune, model: base, dataset: labelled, seeds: 3}
  after: {uses: finetune, model: adapted, dataset: labelled, seeds: 3}
  score: {uses: evaluate, model: after, baseline: before, dataset: labelled}

# Continue the public Chinese BERT on your own text, and see whether that beats the original on your labels.
# Its tokens are single characters, so a mask over a whole word is a harder and more useful task.
# Change the paths and the column names. For files in GBK, add `encoding: gb18030`. BERT-base wants a GPU.
name: adaptation-chinese
store: runs

stages:
  labelled: {uses: dataset, train: data/labelled.csv, text: text, label: label, split: {validation: 0.1, test: 0.1}}
  corpus: {uses: ingest, sources: [{path: data/corpus}], exclude: [labelled]}
  base: {uses: load, source: google-bert/bert-base-chinese}
  masks: {uses: shard, corpus: corpus, vocab: base, whole_words: true, nsp: false, mask_rate: 0.15}
  adapted: {uses: pretrain, init: base, shards: masks, epochs: 3, dropout: 0.1}

  before: {uses: finetune, model: base, dataset: labelled, seeds: 3}
  after: {uses: finetune, model: adapted, dataset: labelled, seeds: 3}
  score: {uses: evaluate, model: after, baseline: before, dataset: labelled}

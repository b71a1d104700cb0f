# The shortest pipeline for your own English or Chinese text. Change the paths and the column names.
# If the texts hold HTML that is not content, add `strip_markup: true` to `labelled` and `corpus`.
name: own-data
store: runs

stages:
  labelled:
    uses: dataset
    task: classification
    train: data/labelled.csv
    text: text
    label: label
    split: {validation: 0.1, test: 0.1}
  corpus:
    uses: ingest
    sources: [{path: data/corpus}]  # a folder of text, JSON Lines, CSV or Parquet files
    exclude: [labelled]
  vocab: {uses: vocab, corpus: corpus, size: 16000}
  masks: {uses: shard, corpus: corpus, vocab: vocab, nsp: false, whole_words: true, length: 256}
  encoder: {uses: pretrain, shards: masks, family: modernbert, size: tiny, steps: 2400, batch_size: 16}
  held-out: {uses: evaluate, model: encoder, shards: masks}
  classifier: {uses: finetune, model: encoder, dataset: labelled}
  score: {uses: evaluate, model: classifier, dataset: labelled}

# From word2vec to XLNet, on one corpus and one task. Each is compared with the first.
# Change the paths and the column names. `clozeline report` puts the scores in one table.
name: lineage
store: runs

stages:
  labelled: {uses: dataset, train: data/labelled.csv, text: text, label: label, split: {validation: 0.1, test: 0.1}}
  corpus: {uses: ingest, sources: [{path: data/corpus}], exclude: [labelled]}
  words: {uses: vocab, corpus: corpus, kind: word, size: 16000}
  pieces: {uses: vocab, corpus: corpus, size: 8192}

  both-ways: {uses: shard, corpus: corpus, vocab: words, objective: causal, direction: both, length: 32}
  word-stream: {uses: shard, corpus: corpus, vocab: words, objective: causal, length: 32}
  stream: {uses: shard, corpus: corpus, vocab: pieces, objective: causal}
  masks: {uses: shard, corpus: corpus, vocab: pieces, objective: mlm}
  orders: {uses: shard, corpus: corpus, vocab: pieces, objective: plm}

  word2vec: {uses: embed, corpus: corpus, vocab: words}
  elmo: {uses: pretrain, family: elmo, shards: both-ways, batch_size: 128, steps: 2000}
  awd-lstm: {uses: pretrain, family: awd-lstm, shards: word-stream, batch_size: 128, steps: 2000}
  gpt: {uses: pretrain, family: gpt, shards: stream, batch_size: 32, steps: 2000}
  bert: {uses: pretrain, family: bert, shards: masks, batch_size: 32, steps: 2000}
  xlnet: {uses: pretrain, family: xlnet, shards: orders, batch_size: 32, steps: 2000}

  own-text: {uses: ingest, sources: [{path: data/labelled.csv, text: text}], exclude: [labelled]}
  own-stream: {uses: shard, corpus: own-text, vocab: words, objective: causal, length: 32}
  tuned-lstm: {uses: pretrain, init: awd-lstm, shards: own-stream, epochs: 2, learning_rate: 4e-3, schedule: slanted}

  on-word2vec: {uses: finetune, model: word2vec, <<: &tuning {dataset: labelled, epochs: 4, length: 256}}
  on-elmo: {uses: finetune, model: elmo, <<: *tuning}
  ulmfit: {uses: finetune, model: tuned-lstm, schedule: slanted, unfreezing: 0.2, <<: *tuning}
  on-gpt: {uses: finetune, model: gpt, <<: *tuning}
  on-bert: {uses: finetune, model: bert, <<: *tuning}
  on-xlnet: {uses: finetune, model: xlnet, <<: *tuning}

  word2vec-score: {uses: evaluate, model: on-word2vec, dataset: labelled}
  elmo-score: {uses: evaluate, model: on-elmo, <<: &scoring {dataset: labelled, baseline: word2vec-score}}
  ulmfit-score: {uses: evaluate, model: ulmfit, <<: *scoring}
  gpt-score: {uses: evaluate, model: on-gpt, <<: *scoring}
  bert-score: {uses: evaluate, model: on-bert, <<: *scoring}
  xlnet-score: {uses: evaluate, model: on-xlnet, <<: *scoring}

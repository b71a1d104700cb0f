# Clozeline's side of the benchmarks. The corpus is given on the command line.
name: benchmarks
stages:
  corpus: {uses: ingest, sources: [{path: CORPUS, format: wikiextractor}], strip_markup: true}
  wordpieces: {uses: vocab, corpus: corpus, kind: wordpiece, size: 30522}
  masks: {uses: shard, corpus: corpus, vocab: wordpieces, objective: mlm, length: 128}
  long-masks: {uses: shard, corpus: corpus, vocab: wordpieces, objective: mlm, length: 512}
  bert: {uses: pretrain, shards: masks, family: bert, size: mini, validation_rows: 1}

  few-pieces: {uses: vocab, corpus: corpus, kind: wordpiece, size: 8192}
  packed: {uses: shard, corpus: corpus, vocab: few-pieces, nsp: false}
  encoder: {uses: pretrain, shards: packed, family: modernbert, size: mini, inner: 736, batch_size: 16}
  one-step: {uses: pretrain, shards: packed, steps: 1, validation_rows: 1}
  another-step: {uses: pretrain, shards: packed, init: one-step, steps: 1, validation_rows: 1}

  uncased: {uses: load, source: google-bert/bert-base-uncased}
  sst2: {uses: dataset, train: data/sst2/train.tsv.gz, text: text_a}
  sentiment: {uses: finetune, model: uncased, dataset: sst2, steps: 20, log_steps: 4}

  unigrams: {uses: vocab, corpus: corpus, kind: unigram, size: 32000}
  orders: {uses: shard, corpus: corpus, vocab: unigrams, objective: plm, length: 128}
  xlnet: {uses: pretrain, shards: orders, family: xlnet, size: mini, memory: 0, steps: 24, log_steps: 6, validation_rows: 1}

  pieces: {uses: vocab, corpus: corpus, kind: bpe, size: 4096}
  stream: {uses: shard, corpus: corpus, vocab: pieces, objective: causal, length: 64}
  with-memory: &transformer-xl
    {uses: pretrain, shards: stream, family: transformer-xl, memory: 64, steps: 1200, batch_size: 32, resources: {cpus: 1}}
  without-memory: {<<: *transformer-xl, memory: 0}
  remembering: {uses: evaluate, model: with-memory, shards: stream}
  made-to-forget: {uses: evaluate, model: with-memory, shards: stream, memory: 0}
  never-remembering: {uses: evaluate, model: without-memory, shards: stream}

  words: {uses: vocab, corpus: corpus, kind: word, size: 30000}
  onward: {uses: shard, corpus: corpus, vocab: words, objective: causal, length: 64}
  both-ways: {uses: shard, corpus: corpus, vocab: words, objective: causal, length: 64, direction: both}
  awd-lstm: {uses: pretrain, shards: onward, family: awd-lstm, size: base, steps: 4, log_steps: 1, validation_rows: 1}
  elmo: {uses: pretrain, shards: both-ways, family: elmo, size: small, steps: 8, log_steps: 2, validation_rows: 1}

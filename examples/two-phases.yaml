# BERT-base as the paper trains it: nine tenths of the steps on rows of 128 tokens, and the rest on 512.
# It wants billions of words and several GPUs; docs/sizing.md has the figures.
name: two-phases
store: runs

stages:
  corpus: {uses: ingest, sources: [{path: data/corpus}], near_duplicates: true}
  vocab: {uses: vocab, corpus: corpus, size: 30522}
  short-rows: {uses: shard, corpus: corpus, vocab: vocab, length: 128}
  long-rows: {uses: shard, corpus: corpus, vocab: vocab, length: 512}

  first:
    uses: pretrain
    shards: short-rows
    size: base
    steps: 900000
    optimizer: adamw
    learning_rate: 1e-4
    warmup: 0.01
    <<: &both {batch_size: 256, dropout: 0.1, resources: {zero: 1}}
  second: {uses: pretrain, init: first, shards: long-rows, steps: 100000, <<: *both}  # with a schedule of its own

  score: {uses: evaluate, model: second, shards: long-rows}
